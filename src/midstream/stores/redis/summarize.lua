-- What the catalog keeps of a stream. The reply is the time of this look and, unless the stream is
-- absent, the fields that `parse` in catalog.lua names.

-- About what Redis adds to the frames, so that the limit also holds for many tiny events.
local STREAM_OVERHEAD, ENTRY_OVERHEAD = 1500, 50

return each_stream(function(state, log)
  local found = record(state, log)
  if not found then
    return sortable(now)
  end
  local lease, size = unpack(call('HMGET', state, 'lease', 'size'))
  local expiry = math.max(call('PEXPIRETIME', state) * 1000, now)
  local over = found[ENDED] or found[LAPSED] and tonumber(lease)
  local entries = call('XLEN', log)
  local bytes = (entries > 0 and size or 0) + entries * ENTRY_OVERHEAD
    + #found[META] + #found[TOPIC] + STREAM_OVERHEAD
  local phase = found[ENDING] and cjson.decode(found[ENDING]).state
    or found[TOKEN] == NO_WRITER and 'queued' or 'running'
  return table.concat({ sortable(now), sortable(found[CREATED]), over and sortable(over) or '-',
    sortable(over and expiry or lease), digits(expiry), digits(bytes), phase,
    redis.sha1hex(found[TOPIC]) }, ' ')
end)
