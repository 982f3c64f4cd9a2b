-- The ended tasks, counted for each ten minutes, so that a count over a long time reads few rows. The sums of this table
-- always equal those of `podherd_tasks`: triggers keep it, so it also follows an older replica or a person.
--
-- They only append, so that no writer waits for another. Pruning folds the rows that are alike into one.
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

CREATE FUNCTION podherd_count_none() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM podherd_counts;
    RETURN NULL;
END $$;
CREATE TRIGGER podherd_count_truncated AFTER TRUNCATE ON podherd_tasks
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_count_none();

-- Creating a trigger has locked writers out, so this and the triggers count each task once.
INSERT INTO podherd_counts
SELECT cluster, floor(end_ms / 600000.0) * 600000, namespace, profile, state, fault, reason,
    count(*), count(*) FILTER (WHERE run_ms > 0 AND coalesce(cpu_ms, 0) = 0),
    coalesce(sum(run_ms), 0), coalesce(sum(cpu_ms), 0), coalesce(sum(gpu_ms), 0), true
FROM podherd_tasks WHERE end_ms IS NOT NULL GROUP BY 1, 2, 3, 4, 5, 6, 7;
