-- The catalog of the streams; _catalog.py says how it is kept true.
--
-- It is one sorted set, so that Redis can only expire or evict it whole. All scores are 0, which
-- orders the members as text, and a member's first character says which list it belongs to:
--
--   i <id> NUL <summary>         every stream, by id
--   a <created> <id>             every stream, by age
--   s <state> : <created> <id>   the streams in a state
--   t <hash> <created> <id>      the streams of a topic, or of none
--   o <time> <id>                the streams that are over, by when they ended or lapsed
--   d <time> <id>                every stream, by when it is due for another look
--   m <time> <id>                marks on streams that were about to change
--   k <time> <bytes>             the size of the keys that expire by then
--   b <bytes>                    the size of all streams and keys
--   c <time> <fingerprint>       since when the servers have kept every key

local format_key, catalog, old_index = unpack(KEYS)

-- Redis serves nobody else during a call.
local AT_ONCE = 400 -- BATCH_SIZE in Python
local SEARCHED_AT_ONCE = 2000
local LEAST_PAUSE = 100000 -- between two looks at a stream that is due
local LAST = '\255' -- no UTF-8 holds it

local function range(from, to, count)
  return call('ZRANGE', catalog, from, to, 'BYLEX', 'LIMIT', '0', digits(count))
end

local function list(head, count)
  return range('[' .. head, '(' .. head .. LAST, count)
end

local function length(head)
  return call('ZLEXCOUNT', catalog, '[' .. head, '(' .. head .. LAST)
end

-- What follows `head` in the one member that begins with it.
local function get(head)
  local member = list(head, 1)[1]
  return member and member:sub(#head + 1)
end

local function put(head, value)
  call('ZREMRANGEBYLEX', catalog, '[' .. head, '(' .. head .. LAST)
  if value then
    call('ZADD', catalog, '0', head .. value)
  end
end

local function total_bytes()
  return tonumber(get('b') or 0)
end

local function keep_until(time)
  local expiry = milliseconds(math.max(time, call('PEXPIRETIME', catalog) * 1000))
  if call('PEXPIREAT', catalog, expiry) == 1 then
    call('SET', format_key, FORMAT, 'PXAT', expiry)
  elseif call('EXISTS', old_index) == 0 then
    call('DEL', format_key)
  end
end

local function set_total(bytes, expiry)
  put('b', bytes > 0 and digits(bytes))
  if bytes == 0 then
    put('c', false)
  end
  keep_until(expiry)
  return bytes
end

-- When the stream was seen, created and over (or '-'), when it is due and expires, its size, its
-- state and the hash of its topic.
local function parse(summary)
  local seen, created, over, due, expiry, bytes, state, topic =
    summary:match('^(%d+) (%d+) (%S+) (%d+) (%d+) (%d+) (%a+) (%x+)$')
  return seen and { seen = seen, created = created, over = over, due = due, expiry = expiry,
    bytes = bytes, state = state, topic = topic }
end

local function entry_of(id)
  return parse(get('i' .. id .. '\0') or '')
end

local function members(id, entry)
  local place = entry.created .. id
  local summary = table.concat({ entry.seen, entry.created, entry.over, entry.due, entry.expiry,
    entry.bytes, entry.state, entry.topic }, ' ')
  local all = { 'i' .. id .. '\0' .. summary, 'a' .. place, 's' .. entry.state .. ':' .. place,
    't' .. entry.topic .. place, 'd' .. entry.due .. id }
  if entry.over ~= '-' then
    all[#all + 1] = 'o' .. entry.over .. id
  end
  return all
end

-- Marks the ids that follow, for streams that will last `lifetime`. Replies with the marks' head
-- and the store's size.
function actions.mark(lifetime)
  local head = 'm' .. sortable(now)
  for i = 3, #ARGV do
    call('ZADD', catalog, '0', head .. ARGV[i])
  end
  keep_until(now + lifetime)
  return { head, total_bytes() }
end

-- Takes each stream's id, its summary and the heads of the marks to remove. Replies with the
-- store's size.
function actions.file(spare_time)
  local bytes, expiry = total_bytes(), now
  for i = 3, #ARGV, 3 do
    local id, summary, marks = unpack(ARGV, i, i + 2)
    local old, new = entry_of(id), parse(summary)
    call('ZREM', old_index, id) -- first, since a Redis at maxmemory then allows the rest
    for head in marks:gmatch('m%d+') do
      call('ZREM', catalog, head .. id)
    end
    if old then
      call('ZREM', catalog, unpack(members(id, old)))
      bytes = bytes - old.bytes
      -- A later look was filed first, or a clock went back. The next look will tell.
      if tonumber(old.seen) > tonumber(summary:sub(1, 16)) then
        new, old.due, old.seen = old, 0, sortable(math.min(old.seen, now))
      end
    end
    if new then
      new.due = sortable(math.max(new.due, now + LEAST_PAUSE))
      for _, member in ipairs(members(id, new)) do
        call('ZADD', catalog, '0', member)
      end
      bytes, expiry = bytes + new.bytes, math.max(expiry, new.expiry)
    end
  end
  return set_total(bytes, expiry + spare_time)
end

-- Takes the lifetime and size of each group of new keys, and stops counting expired ones. Replies
-- with the store's size.
function actions.count_keys()
  local bytes, expiry = total_bytes(), now
  local expired = range('[k', '(k' .. sortable(now), AT_ONCE)
  if #expired == 0 and #ARGV == 1 then
    return bytes
  end
  for _, member in ipairs(expired) do
    bytes = bytes - member:sub(18) * call('ZREM', catalog, member)
  end
  for i = 2, #ARGV, 2 do
    local time, size = now + ARGV[i], ARGV[i + 1]
    bytes = bytes + size * call('ZADD', catalog, '0', 'k' .. sortable(time) .. size)
    expiry = math.max(expiry, time)
  end
  return set_total(bytes, expiry)
end

-- Replies with `time`, or the present for 0, and as of then: some marks after `cursor` that were
-- `age` old, and some ids that were due.
function actions.doubts(cursor, age, time)
  time = time == '0' and now or tonumber(time)
  local due = call('ZRANGE', old_index, '0', digits(AT_ONCE - 1))
  for _, member in ipairs(range('[d', '(d' .. sortable(time), AT_ONCE - #due)) do
    due[#due + 1] = member:sub(18)
  end
  return { time, range('(' .. cursor, '(m' .. sortable(time - age + 1), AT_ONCE), due }
end

-- Replies with the store's size, and the id and time of creation of some streams to drop for it to
-- come down to `max_bytes`.
function actions.surplus(max_bytes)
  local excess, streams = total_bytes() - max_bytes, {}
  for _, member in ipairs(list('o', AT_ONCE)) do
    if excess <= 0 then
      break
    end
    local id = member:sub(18)
    local entry = entry_of(id)
    streams[#streams + 1] = { id, entry.created }
    excess = excess - entry.bytes
  end
  return { total_bytes(), streams }
end

-- A place is `<created> <id>`. Replies with matching places, and the place at which to go on if
-- there may be more. Places found by id come in no order, and may lie after `before`.
function actions.search(limit, before, id_prefix, state, topic)
  local heads, head = {}, 'a'
  if state ~= '' then
    heads[#heads + 1] = 's' .. state .. ':'
  end
  if topic ~= '' then
    heads[#heads + 1] = 't' .. redis.sha1hex(topic:sub(2))
  end
  for _, each in ipairs(heads) do
    head = length(each) <= length(head) and each or head
  end

  local found = {}
  local function consider(place)
    if place:sub(17, 16 + #id_prefix) ~= id_prefix then
      return
    end
    for _, each in ipairs(heads) do
      if not call('ZSCORE', catalog, each .. place) then
        return
      end
    end
    found[#found + 1] = place
  end

  if id_prefix ~= '' and length('i' .. id_prefix) <= SEARCHED_AT_ONCE then
    for _, member in ipairs(list('i' .. id_prefix, SEARCHED_AT_ONCE)) do
      local id, summary = member:match('^i(.*)%z(.*)$')
      consider(parse(summary).created .. id)
    end
    return { found, false }
  end

  limit = tonumber(limit)
  local filtered = id_prefix ~= '' or #heads > 1
  local count = filtered and SEARCHED_AT_ONCE or math.min(limit, SEARCHED_AT_ONCE)
  local walked = call('ZRANGE', catalog, '(' .. head .. before, '[' .. head, 'BYLEX', 'REV',
    'LIMIT', '0', digits(count))
  for _, member in ipairs(walked) do
    consider(member:sub(#head + 1))
    if #found == limit then
      break
    end
  end
  return { found, #walked == count and walked[count]:sub(#head + 1) }
end

-- Takes for how long a process has known the servers by this fingerprint, and replies with the
-- longest that any has. It is kept only while there are streams.
function actions.continuity(fingerprint, age)
  local since, known = (get('c') or ''):match('^(%d+) (.*)$')
  if known == fingerprint and now - since >= tonumber(age) then
    return now - since
  end
  if total_bytes() > 0 then
    put('c', sortable(now - age) .. ' ' .. fingerprint)
  end
  return tonumber(age)
end

local format = call('GET', format_key)
if format and format ~= FORMAT then
  return { err = wrong_format(format) }
end
return actions[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 6)))
