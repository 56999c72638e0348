return call('MGET', unpack(KEYS))
