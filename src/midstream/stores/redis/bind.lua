-- ARGV holds each name's expected value, new value and milliseconds. A value is '' for unbound,
-- and else begins with '='. The reply for a name is what it is bound to afterwards.

local replies = {}
for index, name in ipairs(KEYS) do
  local expected, value, milliseconds = unpack(ARGV, 3 * index - 2, 3 * index)
  local bound = call('GET', name)
  local current = bound and '=' .. bound or ''
  if current ~= expected and current ~= value then
    replies[index] = bound
  elseif value == '' then
    call('DEL', name)
    replies[index] = false
  else
    call('SET', name, value:sub(2), 'PX', digits(math.max(milliseconds, 1)))
    replies[index] = value:sub(2)
  end
end
return replies
