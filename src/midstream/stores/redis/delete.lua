-- The reply is the record that the stream had.

local endings_channel = ARGV[1]

return each_stream(function(state, log)
  local found = record(state, log)
  call('UNLINK', state, log)
  if found then
    hint(endings_channel, state)
  end
  return found
end)
