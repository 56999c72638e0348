from midstream.client.policy._retries import MAX_DELAY, Backoff


def outage(backoff, now=1000.0):
    delays = []
    while (delay := backoff.delay(now)) is not None:
        delays.append(delay)
        now += delay
    return delays


def test_delays_start_at_zero_grow_to_a_cap_and_fill_the_patience():
    delays = outage(Backoff(120))
    assert delays[0] == 0
    assert delays[:8] == sorted(delays[:8])
    assert MAX_DELAY / 2 <= max(delays) <= MAX_DELAY
    assert abs(sum(delays) - 120) < 1e-6


def test_two_clients_do_not_retry_in_step():
    assert outage(Backoff(120)) != outage(Backoff(120))


def test_time_spent_before_a_failure_costs_no_patience():
    backoff = Backoff(120)
    outage(backoff)
    backoff.end_outage()
    assert abs(sum(outage(backoff, now=1e5)) - 120) < 1e-6


def test_a_first_wait_longer_than_the_patience_is_kept():
    assert Backoff(120).delay(0, at_least=300) == 300
