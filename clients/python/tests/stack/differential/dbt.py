"""The Airflow DAG that the real Cosmos makes of two models. A script stands in for dbt, and prints what it would."""

import json

from common import CALLBACKS, SHARED
from cosmos import DbtDag, ExecutionConfig, ExecutionMode, LoadMode, ProjectConfig, RenderConfig

MODELS = {"model.shop.orders": [], "model.shop.revenue": ["model.shop.orders"]}

nodes = {
    name: {"resource_type": "model", "original_file_path": f"{name}.sql", "depends_on": {"nodes": parents}}
    | {"tags": [], "config": {}}
    for name, parents in MODELS.items()
}
if not (manifest := SHARED / "manifest.json").exists():
    manifest.write_text(json.dumps({"nodes": nodes}))

results = [{"node_info": {"unique_id": name, "resource_type": "model", "node_status": "success"}} for name in MODELS]
lines = [json.dumps({"info": {"name": "NodeFinished", "msg": "done"}, "data": each}, indent=None) for each in results]
(SHARED / "dbt.log").write_text("".join(f"{line}\n" for line in lines))

dag = DbtDag(
    dag_id="dbt",
    project_config=ProjectConfig(manifest_path=manifest, project_name="shop"),
    render_config=RenderConfig(load_method=LoadMode.DBT_MANIFEST, emit_datasets=False),
    execution_config=ExecutionConfig(execution_mode=ExecutionMode.WATCHER_KUBERNETES, dbt_project_path="/shop"),
    default_args={"executor": "LocalExecutor", **CALLBACKS},
    operator_args={
        "pod_template_file": str(SHARED / "plain.yaml"),
        "cmds": ["sh", "-c", f"echo run >>{SHARED}/{{{{ run_id }}}}.dbt.runs; cat {SHARED}/dbt.log"],
        "startup_timeout_seconds": 900,
    },
)
