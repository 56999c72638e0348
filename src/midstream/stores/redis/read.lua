-- ARGV holds the most bytes to read of a stream, then each stream's seq. The reply for a stream
-- is its record, followed by its entries.

local max_bytes = tonumber(ARGV[1])

-- XRANGE is bounded by count alone, so this bounds what one call can fetch in vain.
local MAX_FETCH_BYTES = 4 * 1024 * 1024

return each_stream(function(state, log, index)
  local reply, largest = record(state, log)
  local seq = tonumber(ARGV[index + 1])
  if not reply or largest == 0 or seq >= reply[NEXT] then
    return reply
  end
  local room, start, expected, length = max_bytes, digits(math.max(seq, 0) + 1), largest, #reply
  while room > 0 do
    local count = math.ceil(math.min(room / expected, MAX_FETCH_BYTES / largest))
    local entries = call('XRANGE', log, start, '+', 'COUNT', digits(count))
    local before = room
    for i = 1, #entries do
      local entry = entries[i][2][2]
      length = length + 1
      reply[length] = entry
      room = room - #entry + HEADER_BYTES
      if room <= 0 then
        return reply
      end
    end
    if #entries < count then
      break
    end
    start, expected = '(' .. entries[count][1], math.max((before - room) / count, 1)
  end
  return reply
end)
