-- After the channel, ARGV holds for each stream '', or the time of creation that it must have.

local endings_channel = ARGV[1]

return each_stream(function(state, log, index)
  local found, created = record(state, log), tonumber(ARGV[index + 1])
  if found and created and found[CREATED] ~= created then
    return 0
  end
  call('UNLINK', state, log)
  if found then
    hint(endings_channel, state)
  end
  return 1
end)
