-- ARGV holds the process, then each stream's text. A tally is a field of its stream's state.

return each_stream(function(state, log, index)
  if record(state, log) then
    call('HSET', state, 'note:' .. ARGV[1], digits(now) .. ' ' .. ARGV[index + 1])
  end
  return 1
end)
