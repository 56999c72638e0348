-- The streams. KEYS holds each one's state and log, and the reply has an item for each.

local HEADER_BYTES = 33 -- of a log entry, before its frames

-- The places of a record's fields, which are those of `Record` in Python.
local TOKEN, META, CREATED, NEXT, ENDING, ENDED, LAPSED, TOPIC = 1, 2, 3, 5, 6, 7, 8, 9
local NO_WRITER = ''

-- The stream's record and the size of its largest entry, or false if it is absent.
local function record(state, log)
  local format, token, meta, created, first, next, lease, ending, ended, size, largest, topic =
    unpack(call('HMGET', state, 'format', 'token', 'meta', 'created', 'first', 'next', 'lease',
      'ending', 'ended', 'size', 'largest', 'topic'))
  if not format then
    return false
  end
  if format ~= FORMAT then
    error(wrong_format(format), 0)
  end
  if size ~= '0' and call('EXISTS', log) == 0 then -- evicted
    first = next
  end
  local lapsed = not ending and tonumber(lease) <= now
  return { token, meta, tonumber(created), tonumber(first), tonumber(next), ending,
    ended and tonumber(ended), lapsed, topic or '' }, tonumber(largest)
end

-- Both keys go at the same instant, so expiry never shows as a gap.
local function expire_at(state, log, time)
  local expiry = milliseconds(time)
  call('PEXPIREAT', state, expiry)
  call('PEXPIREAT', log, expiry)
end

-- A running stream's expiry moves in steps, so that most writes need not touch it.
local EXPIRY_STEP = 100000

local function next_step(time)
  return time - time % EXPIRY_STEP + EXPIRY_STEP
end

-- A hint is never worth failing for, as it would if the user may not publish.
local function hint(channel, message)
  redis.pcall('PUBLISH', channel, message)
end

-- An error is the reply for its own stream alone.
local function attempt(action, index)
  local ok, result = pcall(action, KEYS[2 * index - 1], KEYS[2 * index], index)
  if ok or type(result) == 'table' then
    return result
  end
  return { err = result }
end

local function each_stream(action)
  local replies = {}
  for index = 1, #KEYS / 2 do
    replies[index] = attempt(action, index)
  end
  return replies
end

local function oldest(log)
  local entry = call('XRANGE', log, '-', '+', 'COUNT', '1')[1]
  return entry[1], #entry[2][2] - HEADER_BYTES
end

local function trim(state, log, size, allowed, newest_id)
  local id, bytes = oldest(log)
  while size > allowed and id ~= newest_id do
    call('XTRIM', log, 'MINID', digits(id:match('^%d+') + 1))
    size = size - bytes
    id, bytes = oldest(log)
  end
  call('HSET', state, 'first', id:match('%d+$'))
  return size
end

-- Adds a stream or takes a reserved one, and replies with its record.
function actions.create()
  local lease, retention, store_is_full = now + ARGV[2], tonumber(ARGV[3]), ARGV[4] == '1'
  local token, meta, topic = unpack(ARGV, 5)
  return each_stream(function(state, log)
    local found = record(state, log)
    if not found then
      if store_is_full then
        return NO_ROOM
      end
      -- HSET comes first: a Redis at maxmemory refuses a script's first write or none.
      call('HSET', state, 'format', FORMAT, 'token', token, 'meta', meta, 'topic', topic,
        'created', digits(now), 'first', '0', 'next', '0', 'lease', digits(lease),
        'size', '0', 'largest', '0')
      call('UNLINK', log) -- of an earlier stream whose state was evicted
    elseif token ~= NO_WRITER and found[TOKEN] == NO_WRITER
      and not found[ENDING] and not found[LAPSED] then
      call('HSET', state, 'token', token, 'lease', digits(lease))
      hint(state, '')
    else
      return found
    end
    expire_at(state, log, next_step(lease) + retention)
    return (record(state, log))
  end)
end

-- Takes each stream's token, seq, entry id, entry, ending and meta. A forced write has '!' for an
-- entry id. The reply for a stream that refuses its write is its record.
function actions.write()
  local lease, retention, max_bytes = now + ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
  local store_is_full, endings_channel = ARGV[5] == '1', ARGV[6]
  local lease_digits, step = digits(lease), next_step(lease)

  local function write(state, log, index)
    local token, seq, id, entry, ending, meta = unpack(ARGV, 6 * index + 1, 6 * index + 6)
    local format, writer, next, old_lease, ended, size, largest = unpack(
      call('HMGET', state, 'format', 'token', 'next', 'lease', 'ended', 'size', 'largest'))
    local forced = id == '!'
    old_lease = tonumber(old_lease)
    if format ~= FORMAT or writer ~= token or ended
      or not forced and (next ~= seq or old_lease <= now) then
      return (record(state, log))
    end
    -- Whoever ends a stream, it is kept for its writer's retention.
    local kept_for = forced and 1000 * call('PEXPIRETIME', state) - next_step(old_lease) or retention

    if entry ~= '' then
      local bytes = #entry - HEADER_BYTES
      if not call('XADD', log, 'NOMKSTREAM', id, 's', entry) then
        -- The first entry, or the first since the log was evicted.
        call('XADD', log, id, 's', entry)
        call('HSET', state, 'first', seq)
        size, old_lease = 0, 0
      end
      -- In a full store a running stream goes on, at the cost of its own oldest events.
      local allowed = store_is_full and math.min(size, max_bytes) or max_bytes
      size = size + bytes
      if size > allowed then
        size = trim(state, log, size, allowed, id)
      end
      if bytes > tonumber(largest) then
        call('HSET', state, 'largest', digits(bytes))
      end
      call('HSET', state, 'next', id:match('^%d+'), 'size', digits(size), 'lease', lease_digits)
      if next_step(old_lease) ~= step then
        expire_at(state, log, step + retention)
      end
    else
      -- Once a script has written, a full Redis lets it go on: streams can still live on and end.
      expire_at(state, log, step + retention)
      call('HSET', state, 'lease', lease_digits, 'next', digits(math.max(seq, next)))
    end

    if meta ~= '' then
      call('HSET', state, 'meta', meta:sub(2))
    end
    if ending ~= '' then
      call('HSET', state, 'ending', ending, 'ended', digits(now))
      expire_at(state, log, now + kept_for)
    end
    if forced then
      hint(endings_channel, state)
    elseif entry ~= '' or ending ~= '' or meta ~= '' then
      hint(state, '')
    end
    return DONE
  end

  -- Appends go first, or the other writes would get them past maxmemory too.
  local replies = {}
  for _, appends in ipairs({ true, false }) do
    for index = 1, #KEYS / 2 do
      if (ARGV[6 * index + 4] ~= '') == appends then
        replies[index] = attempt(write, index)
      end
    end
  end
  return replies
end

-- Takes each stream's seq. The reply for a stream is its record, followed by its entries.
function actions.read()
  local max_bytes = tonumber(ARGV[2])
  -- XRANGE is bounded by count alone, so this bounds what one call can fetch in vain.
  local MAX_FETCH_BYTES = 4 * 1024 * 1024

  return each_stream(function(state, log, index)
    local reply, largest = record(state, log)
    local seq = tonumber(ARGV[index + 2])
    if not reply or largest == 0 or seq >= reply[NEXT] then
      return reply
    end
    local room, start, expected, length = max_bytes, digits(math.max(seq, 0) + 1), largest, #reply
    while room > 0 do
      local count = math.ceil(math.min(room / expected, MAX_FETCH_BYTES / largest))
      local entries = call('XRANGE', log, start, '+', 'COUNT', digits(count))
      local before = room
      for i = 1, #entries do
        local entry = entries[i][2][2]
        length = length + 1
        reply[length] = entry
        room = room - #entry + HEADER_BYTES
        if room <= 0 then
          return reply
        end
      end
      if #entries < count then
        break
      end
      start, expected = '(' .. entries[count][1], math.max((before - room) / count, 1)
    end
    return reply
  end)
end

-- Takes for each stream '', or the time of creation that it must have to be deleted.
function actions.delete()
  local endings_channel = ARGV[2]
  return each_stream(function(state, log, index)
    local found, created = record(state, log), tonumber(ARGV[index + 2])
    if not found then
      call('UNLINK', log)
    elseif not created or found[CREATED] == created then
      call('UNLINK', state, log)
      hint(endings_channel, state)
    end
    return DONE
  end)
end

-- Takes each stream's text. A tally is a field of its stream's state.
function actions.put_tallies()
  local field = 'note:' .. ARGV[2]
  return each_stream(function(state, log, index)
    if record(state, log) then
      call('HSET', state, field, digits(now) .. ' ' .. ARGV[index + 2])
    end
    return DONE
  end)
end

-- The reply for a stream is the text and the age of each of its tallies.
function actions.tallies()
  return each_stream(function(state)
    local fields, tallies = call('HGETALL', state), {}
    for i = 1, #fields, 2 do
      if fields[i]:sub(1, 5) == 'note:' then
        local time, text = fields[i + 1]:match('^(%d+) (.*)$')
        tallies[#tallies + 1] = { text, math.max(now - time, 0) }
      end
    end
    return tallies
  end)
end

-- The reply for a stream is what the catalog keeps of it: the time of this look and, unless it is
-- absent, the other fields that `parse` in catalog.lua names.
function actions.summarize()
  local stream_overhead, entry_overhead = unpack(ARGV, 2)
  return each_stream(function(state, log)
    local found = record(state, log)
    if not found then
      return sortable(now)
    end
    local lease, size = unpack(call('HMGET', state, 'lease', 'size'))
    local expiry = math.max(call('PEXPIRETIME', state) * 1000, now)
    local over = found[ENDED] or found[LAPSED] and tonumber(lease)
    local entries = call('XLEN', log)
    local bytes = (entries > 0 and size or 0) + entries * entry_overhead
      + #found[META] + #found[TOPIC] + stream_overhead
    local phase = found[ENDING] and cjson.decode(found[ENDING]).state
      or found[TOKEN] == NO_WRITER and 'queued' or 'running'
    return table.concat({ sortable(now), sortable(found[CREATED]), over and sortable(over) or '-',
      sortable(over and expiry or lease), digits(expiry), digits(bytes), phase,
      redis.sha1hex(found[TOPIC]) }, ' ')
  end)
end

return actions[ARGV[1]]()
