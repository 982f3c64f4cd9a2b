-- Only additions, so that replicas which know version 1.0 can go on beside newer ones.

-- A key can be longer than an index entry.
CREATE INDEX podherd_tasks_by_key ON podherd_tasks (cluster, left(key, 256)) WHERE key IS NOT NULL;

ALTER TABLE podherd_schema ADD COLUMN minor integer NOT NULL DEFAULT 0;

-- A Job that has ended now has what searches read too, with its name as `pod_name` and `key`. Its end has a column of
-- its own, since older replicas take every row with an `end_ms` for a task.
ALTER TABLE podherd_tasks
    ADD COLUMN job_end_ms bigint,
    ADD COLUMN cron_job text COLLATE "C",
    ADD COLUMN condition_reason text COLLATE "C";
CREATE INDEX podherd_jobs_for_searches ON podherd_tasks (cluster, job_end_ms, uid) WHERE job_end_ms IS NOT NULL;
-- The Jobs that an older replica wrote, without those columns.
CREATE INDEX podherd_jobs_to_index ON podherd_tasks (cluster) WHERE is_job AND verdict IS NOT NULL AND state IS NULL;

-- Spans of time, from which an answer's gaps follow. Times are milliseconds, and `end_ms` is the last one in the span.
CREATE TABLE podherd_coverage (
    cluster integer NOT NULL,
    is_job boolean NOT NULL,
    -- 1: a watch missed nothing in it. 2: verdicts that ended in it have left memory. 3: they have left this table too.
    claim smallint NOT NULL,
    -- '' for all.
    namespace text COLLATE "C" NOT NULL,
    start_ms bigint NOT NULL,
    end_ms bigint NOT NULL,
    PRIMARY KEY (cluster, is_job, claim, namespace, start_ms)
);

-- Whoever deletes a verdict leaves a gap, also an older replica or a person.
CREATE FUNCTION podherd_note_dropped() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO podherd_coverage AS stored
    SELECT cluster, is_job, 3, namespace, -9223372036854775808,
        max(coalesce(end_ms, job_end_ms, (extract(epoch FROM coalesce(gone_at, written_at)) * 1000)::int8))
    FROM dropped WHERE verdict IS NOT NULL GROUP BY cluster, is_job, namespace
    ON CONFLICT (cluster, is_job, claim, namespace, start_ms) DO UPDATE SET end_ms = greatest(stored.end_ms, excluded.end_ms);
    RETURN NULL;
END $$;
CREATE TRIGGER podherd_note_dropped AFTER DELETE ON podherd_tasks REFERENCING OLD TABLE AS dropped
    FOR EACH STATEMENT EXECUTE FUNCTION podherd_note_dropped();
