-- What every script begins with. Times are microseconds on this server's clock.

local FORMAT = '1'
local HEADER_BYTES = 33 -- of a log entry, before its frames

local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function digits(number)
  return string.format('%d', number)
end

-- Digits of one width, which sort as their numbers do.
local function sortable(number)
  return string.format('%016d', number)
end

local function check_format(format)
  if format ~= FORMAT then
    error('FORMAT ' .. tostring(tonumber(format)), 0)
  end
end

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
  check_format(format)
  if size ~= '0' and call('EXISTS', log) == 0 then -- evicted
    first = next
  end
  local lapsed = not ending and tonumber(lease) <= now
  return { token, meta, tonumber(created), tonumber(first), tonumber(next), ending,
    ended and tonumber(ended), lapsed, topic or '' }, tonumber(largest)
end

-- Both keys go at the same instant, so expiry never shows as a gap.
local function expire_at(state, log, time)
  local milliseconds = digits(math.ceil(time / 1000))
  call('PEXPIREAT', state, milliseconds)
  call('PEXPIREAT', log, milliseconds)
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

-- KEYS holds each stream's state and log. An error is the reply for its own stream alone.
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

