-- After the first five, ARGV holds each stream's token, seq, entry id, entry, ending and meta. A
-- forced write has '!' for an entry id, and a new meta begins with '='. The reply for a stream is
-- 1, or its record if it was refused.

local lease, retention = now + ARGV[1], tonumber(ARGV[2])
local max_bytes, store_is_full, endings_channel = tonumber(ARGV[3]), ARGV[4] == '1', ARGV[5]
local lease_digits, step = digits(lease), next_step(lease)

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

local function write(state, log, index)
  local token, seq, id, entry, ending, meta = unpack(ARGV, 6 * index, 6 * index + 5)
  local format, writer, next, old_lease, ended, size, largest = unpack(
    call('HMGET', state, 'format', 'token', 'next', 'lease', 'ended', 'size', 'largest'))
  local forced = id == '!'
  old_lease = tonumber(old_lease)
  if format ~= FORMAT or writer ~= token or ended
    or not forced and (next ~= seq or old_lease <= now) then
    return (record(state, log))
  end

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
    call('HSET', state, 'lease', lease_digits, 'next', tonumber(seq) > tonumber(next) and seq or next)
  end

  if meta ~= '' then
    call('HSET', state, 'meta', meta:sub(2))
  end
  if ending ~= '' then
    call('HSET', state, 'ending', ending, 'ended', digits(now))
    expire_at(state, log, now + retention)
  end
  if forced then
    hint(endings_channel, state)
  elseif entry ~= '' or ending ~= '' or meta ~= '' then
    hint(state, '')
  end
  return 1
end

-- Appends go first, or the other writes would get them past maxmemory too.
local replies = {}
for _, appends in ipairs({ true, false }) do
  for index = 1, #KEYS / 2 do
    if (ARGV[6 * index + 3] ~= '') == appends then
      replies[index] = attempt(write, index)
    end
  end
end
return replies
