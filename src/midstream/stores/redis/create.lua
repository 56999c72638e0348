-- Adds a stream or takes a reserved one. The reply is its record, or nil if there is no room.

local lease, retention, store_is_full = now + ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
local token, meta, topic = unpack(ARGV, 4)

return each_stream(function(state, log)
  local found = record(state, log)
  if not found then
    if store_is_full then
      return false
    end
    -- HSET comes first: a Redis at maxmemory refuses a script's first write or none.
    call('HSET', state, 'format', FORMAT, 'token', token, 'meta', meta, 'topic', topic,
      'created', digits(now), 'first', '0', 'next', '0', 'lease', digits(lease),
      'size', '0', 'largest', '0')
    call('UNLINK', log) -- of an earlier stream whose state was evicted
  elseif token ~= NO_WRITER and found[TOKEN] == NO_WRITER
    and not found[ENDING] and not found[LAPSED] then
    call('HSET', state, 'token', token, 'lease', digits(lease))
    hint(state, '')
  else
    return found
  end
  expire_at(state, log, next_step(lease) + retention)
  return (record(state, log))
end)
