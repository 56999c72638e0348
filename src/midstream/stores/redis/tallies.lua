-- The reply for a stream is the text and the age of each of its tallies.

return each_stream(function(state)
  local fields, tallies = call('HGETALL', state), {}
  for i = 1, #fields, 2 do
    if fields[i]:sub(1, 5) == 'note:' then
      local time, text = fields[i + 1]:match('^(%d+) (.*)$')
      tallies[#tallies + 1] = { text, math.max(now - time, 0) }
    end
  end
  return tallies
end)
