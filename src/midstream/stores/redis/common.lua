-- What every script begins with. A script defines `actions`, and ARGV[1] names the one to run.
-- Times are microseconds on this server's clock. An argument that may be absent is '' if it is, and
-- else begins with '='.

local FORMAT = '1'
local DONE, NO_ROOM = 1, 0

local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local actions = {}

local function digits(number)
  return string.format('%d', number)
end

-- Digits of one width, which sort as their numbers do.
local function sortable(number)
  return string.format('%016d', number)
end

local function milliseconds(time)
  return digits(math.ceil(time / 1000))
end

local function wrong_format(format)
  return 'FORMAT ' .. tostring(tonumber(format))
end

