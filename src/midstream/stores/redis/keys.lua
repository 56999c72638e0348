-- The names that are bound to values. KEYS holds them, and the reply is what each is bound to.

-- Takes each name's expected value, new value and lifetime.
function actions.bind()
  local store_is_full = ARGV[2] == '1'
  local replies = {}
  for index, name in ipairs(KEYS) do
    local expected, value, lifetime = unpack(ARGV, 3 * index, 3 * index + 2)
    local bound = call('GET', name)
    local current = bound and '=' .. bound or ''
    if current ~= expected and current ~= value then
      replies[index] = bound
    elseif value == '' then
      call('DEL', name)
      replies[index] = false
    elseif store_is_full and not bound then
      replies[index] = NO_ROOM
    else
      call('SET', name, value:sub(2), 'PXAT', milliseconds(now + lifetime))
      replies[index] = value:sub(2)
    end
  end
  return replies
end

function actions.bound()
  return call('MGET', unpack(KEYS))
end

return actions[ARGV[1]]()
