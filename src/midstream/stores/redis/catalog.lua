-- The catalog of the streams; _catalog.py says how it is kept true. ARGV[1] names an action.
--
-- It is one sorted set, so that Redis can only expire or evict it whole. All scores are 0, which
-- orders the members as text, and a member's first character says which list it belongs to:
--
--   i <id> NUL <summary>         every stream, by id
--   a <created> <id>             every stream, by age
--   s <state> : <created> <id>   the streams in a state
--   t <hash> <created> <id>      the streams of a topic
--   o <time> <id>                the streams that are over, by when they ended or lapsed
--   d <time> <id>                every stream, by when it is due for another look
--   m <time> <id>                marks on streams that were about to change
--   b <bytes>                    the size of all streams
--   c <time> <fingerprint>       since when the servers have kept every key

local format_key, catalog, old_index = unpack(KEYS)

local AT_ONCE = 500 -- Redis serves nobody else during a call
local SEARCHED_AT_ONCE = 2000
local SECOND = 1000000
local LAST = '\255' -- no UTF-8 holds it
local NO_TOPIC = redis.sha1hex('')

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
  local milliseconds = digits(math.max(math.ceil(time / 1000), call('PEXPIRETIME', catalog)))
  if call('PEXPIREAT', catalog, milliseconds) == 1 then
    call('SET', format_key, FORMAT, 'PXAT', milliseconds)
  elseif call('EXISTS', old_index) == 0 then
    call('DEL', format_key)
  end
end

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
    'd' .. entry.due .. id }
  if entry.topic ~= NO_TOPIC then
    all[#all + 1] = 't' .. entry.topic .. place
  end
  if entry.over ~= '-' then
    all[#all + 1] = 'o' .. entry.over .. id
  end
  return all
end

local actions = {}

actions.bytes = total_bytes

-- Marks the ids that follow, for streams that will last `lifetime`. Replies with the marks' head
-- and the size of all streams.
function actions.mark(lifetime)
  local head = 'm' .. sortable(now)
  for i = 3, #ARGV do
    call('ZADD', catalog, '0', head .. ARGV[i])
  end
  keep_until(now + lifetime)
  return { head, total_bytes() }
end

-- Takes `count` pairs of an id and its summary, then marks to remove. Replies with the size of
-- all streams.
function actions.file(spare_time, count)
  local bytes, expiry = total_bytes(), now
  local first_mark = 4 + 2 * count
  for i = 4, first_mark - 1, 2 do
    local id, summary = ARGV[i], ARGV[i + 1]
    local old, new = entry_of(id), parse(summary)
    call('ZREM', old_index, id)
    if old then
      call('ZREM', catalog, unpack(members(id, old)))
      bytes = bytes - old.bytes
      -- A later look was filed first, or a clock went back. The next look will tell.
      if tonumber(old.seen) > tonumber(summary:sub(1, 16)) then
        new, old.due, old.seen = old, 0, sortable(math.min(old.seen, now))
      end
    end
    if new then
      new.due = sortable(math.max(new.due, now + SECOND / 10))
      for _, member in ipairs(members(id, new)) do
        call('ZADD', catalog, '0', member)
      end
      bytes, expiry = bytes + new.bytes, math.max(expiry, new.expiry)
    end
  end
  for i = first_mark, #ARGV do
    call('ZREM', catalog, ARGV[i])
  end
  put('b', bytes > 0 and digits(bytes))
  if bytes == 0 then
    put('c', false)
  end
  keep_until(expiry + spare_time)
  return bytes
end

-- Replies with the time, some marks after `cursor` that are `age` old, and some ids that are due.
function actions.doubts(cursor, age)
  local due = call('ZRANGE', old_index, '0', digits(AT_ONCE - 1))
  for _, member in ipairs(range('[d', '(d' .. sortable(now), AT_ONCE - #due)) do
    due[#due + 1] = member:sub(18)
  end
  return { now, range('(' .. cursor, '(m' .. sortable(now - age + 1), AT_ONCE), due }
end

-- Replies with the id and time of creation of the streams to drop for the rest to fit.
function actions.surplus(max_bytes)
  local excess, streams = total_bytes() - max_bytes, {}
  for _, member in ipairs(list('o', AT_ONCE)) do
    if excess < 0 then
      break
    end
    local id = member:sub(18)
    local entry = entry_of(id)
    streams[#streams + 1] = { id, entry.created }
    excess = excess - entry.bytes
  end
  return streams
end

-- A place is `<created> <id>`. Replies with matching places, and the place at which to go on if
-- there may be more. Places found by id come in no order, and may lie after `before`.
function actions.search(limit, before, id_prefix, state, topic)
  local heads, head = {}, 'a'
  if state ~= '' then
    heads[#heads + 1] = 's' .. state .. ':'
  end
  if #topic > 1 then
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
    if topic ~= '=' or entry_of(place:sub(17)).topic == NO_TOPIC then
      found[#found + 1] = place
    end
  end

  if id_prefix ~= '' and length('i' .. id_prefix) <= SEARCHED_AT_ONCE then
    for _, member in ipairs(list('i' .. id_prefix, SEARCHED_AT_ONCE)) do
      local id, summary = member:match('^i(.*)%z(.*)$')
      consider(parse(summary).created .. id)
    end
    return { found, false }
  end

  limit = tonumber(limit)
  local filtered = id_prefix ~= '' or #heads > 1 or topic == '='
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
  local since, known = (get('c') or ''):match('^(%d+)(.*)$')
  if known == fingerprint and now - since >= tonumber(age) then
    return now - since
  end
  if total_bytes() > 0 then
    put('c', sortable(now - age) .. fingerprint)
  end
  return tonumber(age)
end

local format = call('GET', format_key)
if format and format ~= FORMAT then
  return { err = 'FORMAT ' .. tostring(tonumber(format)) }
end
return actions[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 6)))
