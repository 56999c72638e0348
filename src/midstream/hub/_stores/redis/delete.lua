local endings_channel = ARGV[1]

return each_stream(function(state, log)
  if record(state, log) then
    hint(endings_channel, state)
  end
  return call('UNLINK', state, log)
end)
