-- Each call of the store is one of these functions, and so one round trip and one transaction.
-- The server keeps their plans, also behind a pooler that cannot keep prepared statements.
--
-- No two calls deadlock. Those that wait for rows take them in the order of their arguments, which
-- the caller has sorted. Any other row is taken after those, and only if it is free. The clock is
-- read once the rows are held, so a call that had to wait judges leases by the time after.

CREATE FUNCTION clock() RETURNS float8 LANGUAGE sql
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;


-- The store's size. Rows count with about what their headers and index entries add.

CREATE FUNCTION segment_bytes(size bigint, segments bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT size + 100 * segments $$;

CREATE FUNCTION stream_bytes(s streams) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT 800 + length(s.id) + length(s.topic) + length(s.meta)
    + segment_bytes(s.size, s.segments) $$;

CREATE FUNCTION key_bytes() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$ SELECT 300::bigint $$;

CREATE FUNCTION used() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT coalesce(sum(bytes), 0) FROM usage);
END $$;

CREATE FUNCTION count_bytes(added bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    free CURSOR FOR SELECT FROM usage FOR UPDATE SKIP LOCKED;
BEGIN
    IF added <> 0 THEN
        FOR unlocked IN free LOOP
            UPDATE usage SET bytes = bytes + added WHERE CURRENT OF free;
            RETURN;
        END LOOP;
        INSERT INTO usage VALUES (added);
    END IF;
END $$;

-- Removes streams that the caller has locked. Their segments may be many, and are left to `sweep`.
CREATE FUNCTION discard(doomed bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    freed bigint;
BEGIN
    WITH gone AS (
        DELETE FROM streams s WHERE key = ANY (doomed)
        RETURNING key, first, stream_bytes(s) AS bytes
    ), noted AS (
        INSERT INTO garbage SELECT key, first FROM gone
    )
    SELECT sum(bytes) INTO freed FROM gone;
    PERFORM count_bytes(-freed);
END $$;

-- Whether there is room, or `make_room` can make some.
CREATE FUNCTION may_grow(max_bytes bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN used() < max_bytes OR (SELECT min(ended_at) FROM streams) IS NOT NULL;
END $$;

-- Drops the streams that ended first while the store is full. False if running ones fill it.
CREATE FUNCTION make_room(max_bytes bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    excess bigint := used() - max_bytes;
    doomed bigint[] := '{}';
    oldest record;
BEGIN
    IF excess < 0 THEN
        RETURN true;
    END IF;
    FOR oldest IN
        SELECT key, stream_bytes(s) AS bytes FROM streams s WHERE ended_at IS NOT NULL
        ORDER BY ended_at LIMIT 1000 FOR UPDATE SKIP LOCKED
    LOOP
        doomed := doomed || oldest.key;
        excess := excess - oldest.bytes;
        EXIT WHEN excess < 0;
    END LOOP;
    PERFORM discard(doomed);
    RETURN may_grow(max_bytes);
END $$;

-- Drops a stream's oldest segments, but not its newest, until it fits and `owed` bytes are freed.
CREATE FUNCTION shorten(stream bigint, max_bytes bigint, owed bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    s streams;
    oldest record;
    kept_from bigint;
    bytes bigint := 0;
    dropped bigint := 0;
BEGIN
    SELECT * INTO s FROM streams WHERE key = stream;
    FOR oldest IN
        SELECT next, length(frames) AS size FROM segments
        WHERE key = stream AND next > s.first AND next < s.next ORDER BY next
    LOOP
        kept_from := oldest.next;
        bytes := bytes + oldest.size;
        dropped := dropped + 1;
        EXIT WHEN s.size - bytes <= max_bytes AND segment_bytes(bytes, dropped) >= owed;
    END LOOP;
    DELETE FROM segments WHERE key = stream AND next > s.first AND next <= kept_from;
    UPDATE streams SET first = kept_from, size = size - bytes, segments = segments - dropped
    WHERE key = stream AND dropped > 0;
    RETURN segment_bytes(bytes, dropped);
END $$;


-- The log.

-- A page's first row has its place among those asked for, its record unless the stream is absent,
-- and its first segment if it has one. Each further row has the place and a segment.
CREATE TYPE page_row AS (
    place bigint, seq bigint, segment_end bigint, frames bytea, sent_at float8,
    token bytea, meta bytea, created_at float8, first bigint, next bigint,
    ending bytea, ended_at float8, lapsed boolean, topic bytea
);

-- Tells the caller to wait longer, since a large value is on its way.
CREATE FUNCTION announced(frames bytea) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE INFO USING MESSAGE = length(frames), ERRCODE = 'MS001';
    RETURN frames;
END $$;

CREATE FUNCTION pages(ids bytea[], seqs bigint[], max_bytes bigint, now float8)
RETURNS SETOF page_row LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE page AS (
        SELECT w.place, s.key, s.next AS last, g.seq, g.next AS segment_end, g.frames, g.sent_at,
            max_bytes - length(g.frames) AS room,
            s.token, s.meta, s.created_at, s.first, s.next, s.ending, s.ended_at,
            s.ending IS NULL AND s.deadline <= now AS lapsed, s.topic
        FROM unnest(ids, seqs) WITH ORDINALITY w(id, seq, place)
        LEFT JOIN streams s ON sha256(s.id) = sha256(w.id) AND s.deadline + s.retention > now
        LEFT JOIN LATERAL (
            SELECT * FROM segments
            WHERE max_bytes > 0 AND w.seq < s.next
                AND key = s.key AND next > greatest(w.seq, s.first)
            ORDER BY next LIMIT 1
        ) g ON true
        UNION ALL
        SELECT p.place, p.key, p.last, g.seq, g.next, g.frames, g.sent_at,
            p.room - length(g.frames),
            NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
        FROM page p, LATERAL (
            SELECT * FROM segments WHERE key = p.key AND next > p.segment_end ORDER BY next LIMIT 1
        ) g
        WHERE p.room > 0 AND p.segment_end < p.last
    )
    SELECT place, seq, segment_end,
        CASE WHEN length(frames) > 32768 THEN announced(frames) ELSE frames END, sent_at,
        token, meta, created_at, first, next, ending, ended_at, lapsed, topic
    FROM page;
END $$;

CREATE FUNCTION read_streams(ids bytea[], seqs bigint[], max_bytes bigint)
RETURNS SETOF page_row LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM pages(ids, seqs, max_bytes, clock());
END $$;

-- One row for each creation, without a record if there was no room for it.
CREATE FUNCTION create_streams(
    ids bytea[], tokens bytea[], metas bytea[], topics bytea[], leases float8[], notices bytea[],
    kept_for float8, max_store_bytes bigint, caller bigint
) RETURNS SETOF page_row LANGUAGE plpgsql AS $$
DECLARE
    c record;
    s streams;
    now float8;
    added bigint := 0;
BEGIN
    FOR c IN
        SELECT * FROM unnest(ids, tokens, metas, topics, leases, notices)
            AS c(id, token, meta, topic, lease, notice)
    LOOP
        LOOP  -- again if another caller adds it first
            SELECT * INTO s FROM streams WHERE sha256(id) = sha256(c.id) FOR UPDATE;
            now := clock();
            IF s.deadline + s.retention <= now THEN
                PERFORM discard(ARRAY[s.key]);
            ELSIF s.state = 'queued' AND s.deadline > now AND c.token <> '' THEN
                UPDATE streams
                SET state = 'running', token = c.token, deadline = now + c.lease,
                    retention = kept_for, sweep_at = now + c.lease + kept_for
                WHERE key = s.key;
                PERFORM note_change(caller, c.notice, NULL);
                EXIT;
            ELSIF s.key IS NOT NULL THEN
                EXIT;
            END IF;
            EXIT WHEN NOT may_grow(max_store_bytes - added);
            INSERT INTO streams (
                id, token, meta, topic, state, created_at, deadline, retention, sweep_at
            ) VALUES (
                c.id, c.token, c.meta, c.topic,
                CASE c.token WHEN '' THEN 'queued' ELSE 'running' END,
                now, now + c.lease, kept_for, now + c.lease + kept_for
            ) ON CONFLICT DO NOTHING RETURNING * INTO s;
            IF FOUND THEN
                added := added + stream_bytes(s);
                EXIT;
            END IF;
        END LOOP;
        RETURN QUERY SELECT * FROM pages(ARRAY[c.id], NULL, 0, now);
    END LOOP;
    IF added > 0 THEN
        PERFORM make_room(max_store_bytes), count_bytes(added);
    END IF;
END $$;

-- Returns the records of the refused writes.
CREATE FUNCTION write_streams(
    ids bytea[], tokens bytea[], seqs bigint[], ends bigint[], data bytea[], sizes bigint[],
    times float8[], states text[], endings bytea[], forcing boolean[], metas bytea[],
    lease float8, max_stream_bytes bigint, max_store_bytes bigint,
    caller bigint, written bytea, forced_to_end bytea
) RETURNS SETOF page_row LANGUAGE plpgsql AS $$
DECLARE
    locked bigint[];
    has_room boolean;
    now float8;
    applied bigint[];
    all_applied boolean;
    added bigint;
    too_long bigint[];
    debts bigint[];
BEGIN
    locked := ARRAY(
        SELECT (SELECT key FROM streams WHERE sha256(id) = sha256(w.id) FOR UPDATE)
        FROM unnest(ids) w(id)
    );
    has_room := make_room(max_store_bytes);
    now := clock();
    WITH changed AS (
        UPDATE streams s SET
            next = greatest(s.next, w.next),
            size = s.size + coalesce(w.size, 0),
            segments = s.segments + (w.size IS NOT NULL)::integer,
            meta = coalesce(w.meta, s.meta),
            state = coalesce(w.state, s.state),
            ending = w.ending,
            ended_at = CASE WHEN w.ending IS NOT NULL THEN now END,
            deadline = CASE WHEN w.ending IS NULL THEN now + lease ELSE now END,
            sweep_at = CASE WHEN w.ending IS NULL THEN s.sweep_at ELSE now + s.retention END
        FROM unnest(locked, tokens, seqs, ends, sizes, states, endings, forcing, metas)
            AS w(key, token, seq, next, size, state, ending, forced, meta)
        WHERE s.key = w.key AND s.ending IS NULL AND s.token = w.token AND CASE
            WHEN w.forced THEN s.deadline + s.retention > now
            ELSE s.deadline > now AND s.next = w.seq
        END
        RETURNING w.key, coalesce(segment_bytes(w.size, 1), 0) AS bytes,
            w.size IS NOT NULL AND (s.size > max_stream_bytes OR NOT has_room) AS must_shorten,
            CASE WHEN w.meta IS NULL THEN 0  -- the subquery sees the row as it was
                ELSE length(w.meta) - (SELECT length(meta) FROM streams WHERE key = w.key)
            END AS meta_growth
    )
    SELECT coalesce(array_agg(key), '{}'), sum(bytes + meta_growth),
        array_agg(key) FILTER (WHERE must_shorten), array_agg(bytes) FILTER (WHERE must_shorten)
    INTO applied, added, too_long, debts FROM changed;
    all_applied := cardinality(applied) = cardinality(ids);

    -- In a select list, unnest passes the frames on. In FROM it would first copy them all.
    INSERT INTO segments SELECT * FROM (
        SELECT unnest(locked) AS key, unnest(seqs), unnest(ends), unnest(times),
            unnest(data) AS frames
    ) w WHERE frames IS NOT NULL AND (all_applied OR key = ANY (applied));

    -- In a full store a running stream goes on, at the cost of its own oldest events.
    FOR n IN 1 .. coalesce(cardinality(too_long), 0) LOOP
        added := added
            - shorten(too_long[n], max_stream_bytes, CASE WHEN has_room THEN 0 ELSE debts[n] END);
    END LOOP;
    PERFORM count_bytes(added), note_change(caller, written, forced_to_end);
    IF NOT all_applied THEN
        RETURN QUERY SELECT * FROM pages(ids, NULL, 0, now)
        WHERE locked[place] IS NULL OR locked[place] <> ALL (applied);
    END IF;
END $$;

CREATE FUNCTION delete_stream(stream_id bytea, caller bigint, notice bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM discard(ARRAY(SELECT key FROM streams WHERE sha256(id) = sha256(stream_id) FOR UPDATE));
    PERFORM note_change(caller, NULL, notice);
END $$;

CREATE FUNCTION find_streams(
    most bigint, before_time float8, before_id bytea, in_state text, of_topic bytea, prefix bytea
) RETURNS TABLE (created_at float8, id bytea) LANGUAGE plpgsql AS $$
DECLARE
    now float8 := clock();
    indexed bytea := substr(prefix, 1, 128);
BEGIN
    RETURN QUERY SELECT s.created_at, s.id FROM streams s
    WHERE s.deadline + s.retention > now
        AND (before_time IS NULL OR (s.created_at, s.id) < (before_time, before_id))
        AND (in_state IS NULL OR s.state = in_state)
        AND (of_topic IS NULL OR sha256(s.topic) = sha256(of_topic))
        AND (prefix = '' OR (  -- no UTF-8 text has the byte ff
            substr(s.id, 1, 128) BETWEEN indexed AND indexed || '\xff'::bytea
            AND position(prefix IN s.id) = 1
        ))
    ORDER BY s.created_at DESC, s.id DESC LIMIT most;
END $$;


-- Keys.

CREATE FUNCTION bind_keys(
    names bytea[], expectations bytea[], new_values bytea[], durations float8[],
    max_store_bytes bigint
) RETURNS TABLE (bound_to bytea, no_room boolean) LANGUAGE plpgsql AS $$
DECLARE
    b record;
    k keys;
    added bigint := 0;
BEGIN
    FOR b IN
        SELECT * FROM unnest(names, expectations, new_values, durations)
            AS b(name, expected, value, seconds)
    LOOP
        no_room := false;
        LOOP  -- again if another caller adds it first
            SELECT * INTO k FROM keys WHERE name = b.name FOR UPDATE;
            bound_to := CASE WHEN k.expires_at > clock() THEN k.value END;
            EXIT WHEN bound_to IS DISTINCT FROM b.expected AND bound_to IS DISTINCT FROM b.value;
            bound_to := b.value;
            IF k.name IS NULL THEN
                EXIT WHEN b.value IS NULL;
                no_room := NOT may_grow(max_store_bytes - added);
                EXIT WHEN no_room;
                INSERT INTO keys VALUES (b.name, b.value, clock() + b.seconds)
                ON CONFLICT DO NOTHING;
                CONTINUE WHEN NOT FOUND;
                added := added + key_bytes();
            ELSIF b.value IS NULL THEN
                DELETE FROM keys WHERE name = b.name;
                added := added - key_bytes();
            ELSE
                UPDATE keys SET value = b.value, expires_at = clock() + b.seconds
                WHERE name = b.name;
            END IF;
            EXIT;
        END LOOP;
        RETURN NEXT;
    END LOOP;
    IF added > 0 THEN
        PERFORM make_room(max_store_bytes);
    END IF;
    PERFORM count_bytes(added);
END $$;

CREATE FUNCTION read_keys(names bytea[]) RETURNS SETOF bytea LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT (SELECT value FROM keys WHERE name = w.name AND expires_at > clock())
    FROM unnest(names) w(name);
END $$;

-- The server's start alone would miss a standby's promotion, and the recovery that follows the
-- crash of one backend. Both leave `intact` empty. The start covers a data directory put back.
CREATE FUNCTION intact_for() RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    noted float8 := (SELECT since FROM intact WHERE table_oid = tableoid);
BEGIN
    IF noted IS NULL THEN
        INSERT INTO intact VALUES ('intact'::regclass, clock()) ON CONFLICT DO NOTHING;
        RETURN 0;
    END IF;
    RETURN greatest(0, clock() - greatest(noted, date_part('epoch', pg_postmaster_start_time())));
END $$;


-- Hints.

CREATE FUNCTION note_change(caller bigint, watchers bytea, everyone bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO changes (made_at, author, for_watchers, for_all)
    VALUES (clock(), caller, watchers, everyone);
END $$;

CREATE FUNCTION notify(channel text, payload text) RETURNS void LANGUAGE sql
AS $$ SELECT pg_catalog.pg_notify(channel, payload) $$;

-- The first row has the snapshot to pass next time. The others have what other callers committed
-- that the snapshot `seen` did not show. Unlike a counter, it misses no overtaken commit.
CREATE FUNCTION read_changes(seen text, caller bigint, watching boolean)
RETURNS TABLE (snapshot text, watchers bytea, everyone bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT pg_current_snapshot()::text, NULL::bytea, NULL::bytea;
    RETURN QUERY SELECT NULL::text, for_watchers, for_all FROM (
        SELECT * FROM changes WHERE xid >= pg_snapshot_xmax(seen::pg_snapshot)
        UNION ALL
        SELECT * FROM changes WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(seen::pg_snapshot)))
    ) unseen
    WHERE author <> caller AND (watching OR for_all IS NOT NULL);
END $$;


-- Tallies.

CREATE FUNCTION put_tallies(ids bytea[], texts bytea[], whose bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tallies
    SELECT s.key, clock(), s.deadline + s.retention, whose, w.tally
    FROM unnest(ids, texts) w(id, tally) JOIN streams s ON sha256(s.id) = sha256(w.id)
    ORDER BY s.key
    ON CONFLICT (key, process) DO UPDATE SET said_at = excluded.said_at, tally = excluded.tally;
END $$;

CREATE FUNCTION read_tallies(ids bytea[]) RETURNS TABLE (place bigint, tally bytea, age float8)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT w.place, t.tally, greatest(0, clock() - t.said_at)
    FROM unnest(ids) WITH ORDINALITY w(id, place)
    JOIN streams s ON sha256(s.id) = sha256(w.id) AND s.deadline + s.retention > clock()
    JOIN tallies t ON t.key = s.key;
END $$;


-- One short step of removing what has expired. True if there may be more.
CREATE FUNCTION sweep() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    step CONSTANT integer := 500;
    stop_at CONSTANT float8 := clock() + 0.02;
    now CONSTANT float8 := clock();
    due bigint[];
    expired_keys integer;
    due_tallies integer;
    removed garbage;
    deleted_to bigint;
BEGIN
    IF NOT pg_try_advisory_xact_lock(x'6D696473'::integer, 'streams'::regclass::integer) THEN
        RETURN false;  -- another process is at it
    END IF;
    PERFORM intact_for();
    DELETE FROM changes WHERE made_at NOT BETWEEN now - 10 AND now + 10;

    due := ARRAY(
        SELECT key FROM streams WHERE sweep_at <= now
        ORDER BY sweep_at LIMIT step FOR UPDATE SKIP LOCKED
    );
    UPDATE streams SET sweep_at = deadline + retention
    WHERE key = ANY (due) AND deadline + retention > now;
    PERFORM discard(ARRAY(SELECT key FROM streams WHERE key = ANY (due) AND sweep_at <= now));

    DELETE FROM keys WHERE name = ANY (ARRAY(
        SELECT name FROM keys WHERE expires_at <= now
        ORDER BY expires_at LIMIT step FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS expired_keys = ROW_COUNT;
    PERFORM count_bytes(-expired_keys * key_bytes());

    -- Tallies are written without a lock on their stream, so they may arrive after it has gone.
    WITH checked AS (
        SELECT key, process, (SELECT deadline + retention FROM streams WHERE key = t.key) AS expiry
        FROM tallies t WHERE sweep_at <= now ORDER BY sweep_at LIMIT step FOR UPDATE SKIP LOCKED
    ), postponed AS (
        UPDATE tallies t SET sweep_at = c.expiry FROM checked c
        WHERE (t.key, t.process) = (c.key, c.process) AND c.expiry > now
    ), deleted AS (
        DELETE FROM tallies t USING checked c
        WHERE (t.key, t.process) = (c.key, c.process) AND coalesce(c.expiry, now) <= now
    )
    SELECT count(*) INTO due_tallies FROM checked;

    FOR removed IN SELECT * FROM garbage ORDER BY key LOOP
        LOOP
            SELECT max(next) INTO deleted_to FROM (
                SELECT next FROM segments WHERE key = removed.key AND next > removed.first
                ORDER BY next LIMIT step
            ) oldest;
            EXIT WHEN deleted_to IS NULL;
            DELETE FROM segments
            WHERE key = removed.key AND next > removed.first AND next <= deleted_to;
            removed.first := deleted_to;
            IF clock() > stop_at THEN
                UPDATE garbage SET first = deleted_to WHERE key = removed.key;
                RETURN true;
            END IF;
        END LOOP;
        DELETE FROM garbage WHERE key = removed.key;
        IF clock() > stop_at THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN step IN (cardinality(due), expired_keys, due_tallies);
END $$;


-- The functions that the store calls carry their settings, since a pooler keeps none for a session.
-- Their plans are made once, often while the tables are empty, and so must be held to the indexes.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'create_streams', 'write_streams', 'read_streams', 'delete_stream', 'find_streams',
        'bind_keys', 'read_keys', 'intact_for', 'read_changes', 'put_tallies', 'read_tallies',
        'sweep'
    ] LOOP
        EXECUTE format(
            'ALTER FUNCTION %I SET search_path FROM CURRENT SET lock_timeout = 2000 SET jit = off
             SET work_mem = 32768 SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
             SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off',
            name
        );
    END LOOP;
END $$;

-- The best index for a search depends on its filters.
ALTER FUNCTION find_streams SET plan_cache_mode = force_custom_plan RESET enable_bitmapscan;
