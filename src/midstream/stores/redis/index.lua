-- The two keys that the streams share: their format, and their ids by time of creation.
-- Every action checks the format first.

local format_key, index = KEYS[1], KEYS[2]
local actions = {}

-- Arguments: how long the keys must last, how many ids to keep, then times and ids.
function actions.add()
  for i = 4, #ARGV, 2 do
    call('ZADD', index, ARGV[i], ARGV[i + 1])
  end
  call('ZREMRANGEBYRANK', index, '0', digits(-1 - ARGV[3]))
  local milliseconds = digits(math.max(math.ceil(ARGV[2] / 1000), call('PTTL', index)))
  if call('PEXPIRE', index, milliseconds) == 1 then
    call('SET', format_key, FORMAT, 'PX', milliseconds)
  end
end

-- Arguments: times and ids. An id stays if it was given to a new stream meanwhile.
function actions.remove()
  for i = 2, #ARGV, 2 do
    if tonumber(call('ZSCORE', index, ARGV[i + 1])) == tonumber(ARGV[i]) then
      call('ZREM', index, ARGV[i + 1])
    end
  end
  if call('EXISTS', index) == 0 then
    call('DEL', format_key)
  end
end

-- Arguments: how many to skip and how many to list.
function actions.newest()
  return call('ZRANGE', index, '+inf', '-inf', 'BYSCORE', 'REV', 'LIMIT', ARGV[2], ARGV[3],
    'WITHSCORES')
end

-- Arguments: the same, and the least age.
function actions.oldest()
  return call('ZRANGE', index, '-inf', digits(now - ARGV[4]), 'BYSCORE', 'LIMIT', ARGV[2], ARGV[3],
    'WITHSCORES')
end

local format = call('GET', format_key)
if format and format ~= FORMAT then
  return { err = 'FORMAT ' .. tostring(tonumber(format)) }
end
return actions[ARGV[1]]()
