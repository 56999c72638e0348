local lease, retention = now + ARGV[1], tonumber(ARGV[2])
local token, meta, reopen = ARGV[3], ARGV[4], ARGV[5] == '1'

-- HSET comes first: a full Redis refuses a script's first write or none.
return each_stream(function(state, log)
  local found = record(state, log)
  if not found then
    call('HSET', state, 'format', FORMAT, 'token', token, 'meta', meta, 'created', digits(now),
      'first', '0', 'next', '0', 'lease', digits(lease), 'size', '0', 'largest', '0')
    call('UNLINK', log) -- of an earlier stream whose state was evicted
  elseif reopen and found[6] then
    call('HSET', state, 'token', token, 'lease', digits(lease))
    call('HDEL', state, 'ending', 'ended')
  else
    return found
  end
  expire_at(state, log, next_step(lease) + retention)
  return (record(state, log))
end)
