-- One row for each Kubernetes cluster. Each write raises `revision`, and so holds this row's lock until it commits.
CREATE TABLE podherd_clusters (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- The UID of its kube-system namespace, where podherd may read that.
    identity text UNIQUE,
    revision bigint NOT NULL DEFAULT 0
);

-- A cluster that was renamed has several names.
CREATE TABLE podherd_cluster_names (
    name text PRIMARY KEY,
    cluster integer NOT NULL REFERENCES podherd_clusters ON DELETE CASCADE
);

-- Tasks and Jobs.
CREATE TABLE podherd_tasks (
    cluster integer NOT NULL,
    uid text COLLATE "C" NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    is_job boolean NOT NULL,
    -- A podherd.v1.Task or Job in protobuf, its size, and as JSON what it has shown so far.
    task bytea NOT NULL,
    bytes integer NOT NULL,
    evidence bytea NOT NULL,
    -- A digest of the task's verdict. Once set, it never changes.
    verdict bytea,
    ended_at timestamptz,
    -- When the pod went.
    gone_at timestamptz,
    -- How far the writer's watch on pods had come, so that a replica that lags overwrites nothing newer.
    watch_version bigint NOT NULL,
    written_at timestamptz NOT NULL,
    -- The write and the process that the row is from, by which other replicas find what is new.
    revision bigint NOT NULL,
    writer bigint NOT NULL,
    -- What searches read, copied from `task`. Only a task that has ended has them. States and faults are the
    -- protocol's numbers, and times are milliseconds.
    end_ms bigint,
    run_ms bigint,
    state integer,
    fault integer,
    reason text COLLATE "C",
    node text COLLATE "C",
    profile text COLLATE "C",
    pod_name text COLLATE "C",
    key text COLLATE "C",
    labels jsonb,
    PRIMARY KEY (cluster, uid)
);
CREATE INDEX podherd_tasks_by_revision ON podherd_tasks (cluster, revision, uid) WHERE verdict IS NOT NULL;
CREATE INDEX podherd_tasks_by_removal ON podherd_tasks (cluster, gone_at);
CREATE INDEX podherd_jobs_by_removal ON podherd_tasks (cluster, gone_at) WHERE is_job;
CREATE INDEX podherd_tasks_by_end ON podherd_tasks (cluster, ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX podherd_tasks_by_namespace ON podherd_tasks (cluster, namespace, ended_at) INCLUDE (bytes)
    WHERE gone_at IS NOT NULL;
CREATE INDEX podherd_tasks_for_searches ON podherd_tasks (cluster, end_ms, uid)
    INCLUDE (namespace, node, state, fault, run_ms) WHERE end_ms IS NOT NULL;
CREATE INDEX podherd_tasks_unsuccessful ON podherd_tasks (cluster, end_ms, uid) WHERE state <> 6;
CREATE INDEX podherd_tasks_by_pod_name ON podherd_tasks (cluster, pod_name) WHERE pod_name IS NOT NULL;

-- The last lines of a container's log. They can hold secrets.
CREATE TABLE podherd_log_tails (
    cluster integer NOT NULL,
    uid text COLLATE "C" NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    kept_ms bigint NOT NULL,
    bytes bigint NOT NULL,
    container text NOT NULL,
    note text NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (cluster, uid)
);

-- The resourceVersion of pods or of Jobs that the rows reflect, for a namespace or, as '', for all.
CREATE TABLE podherd_positions (
    cluster integer NOT NULL,
    is_job boolean NOT NULL,
    namespace text NOT NULL,
    version text NOT NULL,
    watch_version bigint NOT NULL,
    written_at timestamptz NOT NULL,
    PRIMARY KEY (cluster, is_job, namespace)
);

-- The data files that have been imported.
CREATE TABLE podherd_imports (
    cluster integer NOT NULL,
    fingerprint bytea NOT NULL,
    imported_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (cluster, fingerprint)
);
