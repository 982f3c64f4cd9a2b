-- From this alone, a start and pruning add up what each namespace uses. A start then reads only its newest rows.
DROP INDEX podherd_tasks_by_namespace;
CREATE INDEX podherd_tasks_by_namespace ON podherd_tasks (cluster, namespace, is_job, gone_at) INCLUDE (bytes)
    WHERE gone_at IS NOT NULL;

-- Two small tables from which ended tasks are counted. Triggers keep them in step with `podherd_tasks`, so they also follow
-- an older replica or a person. Creating a trigger locks writers out, so the first filling misses nothing.

-- The tasks of each ten minutes. Triggers only append, so that no writer waits for another, and pruning folds the rows
-- that are alike into one.
CREATE TABLE podherd_counts (
    cluster integer NOT NULL,
    -- When the ten minutes begin.
    end_ms bigint NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    profile text COLLATE "C",
    state integer,
    fault integer,
    reason text COLLATE "C",
    -- These are negative for tasks that were deleted or replaced.
    tasks bigint NOT NULL,
    without_requests bigint NOT NULL,
    run_ms numeric NOT NULL,
    cpu_ms numeric NOT NULL,
    gpu_ms numeric NOT NULL,
    is_folded boolean NOT NULL DEFAULT false
);
-- With no primary key, a database that publishes its changes would otherwise refuse to delete from it.
ALTER TABLE podherd_counts REPLICA IDENTITY FULL;
CREATE INDEX podherd_counts_by_end ON podherd_counts (cluster, end_ms);
CREATE INDEX podherd_counts_to_fold ON podherd_counts (cluster, end_ms) WHERE NOT is_folded;

-- Adds the rows in `changed`, or with the argument -1 takes them off.
CREATE FUNCTION podherd_count() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    factor integer := TG_ARGV[0];
BEGIN
    INSERT INTO podherd_counts
    SELECT cluster, floor(end_ms / 600000.0) * 600000, namespace, profile, state, fault, reason,
        factor * count(*), factor * count(*) FILTER (WHERE run_ms > 0 AND coalesce(cpu_ms, 0) = 0),
        factor * coalesce(sum(run_ms), 0), factor * coalesce(sum(cpu_ms), 0), factor * coalesce(sum(gpu_ms), 0)
    FROM changed WHERE end_ms IS NOT NULL GROUP BY 1, 2, 3, 4, 5, 6, 7;
    RETURN NULL;
END $$;
CREATE TRIGGER podherd_count_inserted AFTER INSERT ON podherd_tasks REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_count('1');
CREATE TRIGGER podherd_count_updated AFTER UPDATE ON podherd_tasks REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_count('1');
CREATE TRIGGER podherd_count_replaced AFTER UPDATE ON podherd_tasks REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_count('-1');
CREATE TRIGGER podherd_count_deleted AFTER DELETE ON podherd_tasks REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_count('-1');

INSERT INTO podherd_counts
SELECT cluster, floor(end_ms / 600000.0) * 600000, namespace, profile, state, fault, reason,
    count(*), count(*) FILTER (WHERE run_ms > 0 AND coalesce(cpu_ms, 0) = 0),
    coalesce(sum(run_ms), 0), coalesce(sum(cpu_ms), 0), coalesce(sum(gpu_ms), 0), true
FROM podherd_tasks WHERE end_ms IS NOT NULL GROUP BY 1, 2, 3, 4, 5, 6, 7;

-- All that a count reads of the tasks that did not succeed. In `podherd_tasks`, nearly each lies on a page of its own.
CREATE TABLE podherd_failures (
    cluster integer,
    end_ms bigint,
    uid text COLLATE "C",
    namespace text COLLATE "C",
    profile text COLLATE "C",
    state integer,
    fault integer,
    reason text COLLATE "C",
    node text COLLATE "C",
    zone text COLLATE "C",
    workload text COLLATE "C",
    labels jsonb,
    run_ms bigint,
    cpu_ms bigint,
    gpu_ms bigint,
    PRIMARY KEY (cluster, end_ms, uid)
);

CREATE FUNCTION podherd_copy_failure() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF OLD.end_ms IS NOT NULL THEN
        DELETE FROM podherd_failures WHERE cluster = OLD.cluster AND end_ms = OLD.end_ms AND uid = OLD.uid;
    END IF;
    IF NEW.end_ms IS NOT NULL AND NEW.state <> 6 THEN
        INSERT INTO podherd_failures
        VALUES (NEW.cluster, NEW.end_ms, NEW.uid, NEW.namespace, NEW.profile, NEW.state, NEW.fault, NEW.reason,
            NEW.node, NEW.zone, NEW.workload, NEW.labels, NEW.run_ms, NEW.cpu_ms, NEW.gpu_ms);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER podherd_failure_inserted AFTER INSERT ON podherd_tasks
    FOR EACH ROW WHEN (NEW.state <> 6) EXECUTE FUNCTION podherd_copy_failure();
CREATE TRIGGER podherd_failure_updated AFTER UPDATE ON podherd_tasks
    FOR EACH ROW WHEN (OLD.state <> 6 OR NEW.state <> 6) EXECUTE FUNCTION podherd_copy_failure();
CREATE TRIGGER podherd_failure_deleted AFTER DELETE ON podherd_tasks
    FOR EACH ROW WHEN (OLD.state <> 6) EXECUTE FUNCTION podherd_copy_failure();

INSERT INTO podherd_failures
SELECT cluster, end_ms, uid, namespace, profile, state, fault, reason, node, zone, workload, labels, run_ms, cpu_ms, gpu_ms
FROM podherd_tasks WHERE end_ms IS NOT NULL AND state <> 6;

CREATE FUNCTION podherd_count_none() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM podherd_counts;
    DELETE FROM podherd_failures;
    RETURN NULL;
END $$;
CREATE TRIGGER podherd_tasks_truncated AFTER TRUNCATE ON podherd_tasks
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_count_none();
