-- Format 1. Times are seconds since the epoch on the server's clock. Users' text is bytea, which
-- takes NUL and does not depend on the database's encoding or collation. It may be longer than an
-- index entry, so indexes hold its digest or its beginning.

CREATE TABLE midstream (format integer NOT NULL);

-- An append changes no indexed column, and half of each page is left free. The row's new version
-- then stays on its page (a HOT update), and the old one is removed without a vacuum.
CREATE TABLE streams (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at float8 NOT NULL,
    ended_at float8,
    retention float8 NOT NULL,
    sweep_at float8 NOT NULL,  -- it does not expire before; a sweep that finds it alive moves this
    deadline float8 NOT NULL,  -- the end of its lease, or its own; it expires `retention` later
    first bigint NOT NULL DEFAULT 0,
    next bigint NOT NULL DEFAULT 0,
    size bigint NOT NULL DEFAULT 0,  -- of its frames
    segments bigint NOT NULL DEFAULT 0,
    state text NOT NULL,
    id bytea NOT NULL,
    token bytea NOT NULL,
    topic bytea NOT NULL,
    meta bytea NOT NULL,
    ending bytea
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.05);
CREATE UNIQUE INDEX streams_by_id ON streams (sha256(id));
CREATE INDEX streams_by_prefix ON streams (substr(id, 1, 128));
CREATE INDEX streams_by_creation ON streams (created_at);
CREATE INDEX streams_by_state ON streams (state, created_at);
CREATE INDEX streams_by_topic ON streams (sha256(topic), created_at);
CREATE INDEX streams_by_ending ON streams (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX streams_by_sweep ON streams (sweep_at);

CREATE TABLE segments (
    key bigint NOT NULL,
    seq bigint NOT NULL,
    next bigint NOT NULL,
    sent_at float8 NOT NULL,
    frames bytea NOT NULL,
    PRIMARY KEY (key, next)
) WITH (
    autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_limit = 2000,
    toast.autovacuum_vacuum_scale_factor = 0.05, toast.autovacuum_vacuum_cost_limit = 2000
);
ALTER TABLE segments ALTER frames SET STORAGE EXTERNAL;  -- compressing would slow each commit

-- Removed streams whose segments are still to be deleted.
CREATE TABLE garbage (key bigint PRIMARY KEY, first bigint NOT NULL);

CREATE TABLE keys (name bytea PRIMARY KEY, value bytea NOT NULL, expires_at float8 NOT NULL)
WITH (autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX keys_by_expiry ON keys (expires_at);

-- The store's size is the sum of these rows. There are as many as there were commits at one time.
CREATE TABLE usage (bytes bigint NOT NULL) WITH (vacuum_truncate = false);

-- The unlogged tables cost no WAL, and the server empties them in a crash or a failover.

CREATE UNLOGGED TABLE tallies (
    key bigint NOT NULL,
    said_at float8 NOT NULL,
    sweep_at float8 NOT NULL,
    process bytea NOT NULL,
    tally bytea NOT NULL,
    PRIMARY KEY (key, process)
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX tallies_by_sweep ON tallies (sweep_at);

-- The streams that each commit of the last seconds touched, as MessagePack lists of ids.
CREATE UNLOGGED TABLE changes (
    xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
    made_at float8 NOT NULL,
    author bigint NOT NULL,
    for_watchers bytea,
    for_all bytea
) WITH (vacuum_truncate = false);
CREATE INDEX changes_by_xid ON changes (xid);
ALTER TABLE changes ALTER for_watchers SET STORAGE EXTERNAL;

-- Since when no commit can have been lost. A dump that is restored gives the table another oid.
CREATE UNLOGGED TABLE intact (table_oid oid PRIMARY KEY, since float8 NOT NULL);
