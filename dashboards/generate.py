"""Writes the Grafana dashboards in grafana/. Run `.venv/bin/python dashboards/generate.py` after changing this file."""

from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import dashboard, prometheus, statetimeline, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
ONE = '{deployment="$deployment"}'
# From the best to the worst.
COLOURS = {"healthy": "green", "starting": "blue", "unknown": "gray", "degraded": "orange", "hung": "red"}
COLOURS["crashed"] = "dark-red"


def _panel(panel: Any, title: str, query: prometheus.Dataquery, span: int) -> Any:
    return panel.title(title).datasource(SOURCE).with_target(query.ref_id("A")).span(span).height(7)


def _graph(title: str, expr: str, legend: str, unit: str = "short", span: int = 12) -> Any:
    query = prometheus.Dataquery().expr(expr).legend_format(legend)
    return _panel(timeseries.Panel(), title, query, span).unit(unit).min(0)


def _table(title: str, metric: str, labels: str, empty: str, span: int = 12) -> Any:
    query = prometheus.Dataquery().expr(f"group by ({labels}) ({metric})").instant().format(PromQueryFormat.TABLE)
    only_labels = model.DataTransformerConfig(
        id_val="organize", options={"excludeByName": {"Time": True, "Value": True}}
    )
    return _panel(table.Panel(), title, query, span).with_transformation(only_labels).no_value(empty)


def _status(selector: str) -> Any:
    """The worst that any node of the deployment reports."""
    ranked = (f'(stallscope_status{{status="{name}"{selector}}} == 1) * {n}' for n, name in enumerate(COLOURS))
    expr = f"max by (deployment) ({' or '.join(ranked)})"
    names = {str(n): model.ValueMappingResult(text=name, color=COLOURS[name]) for n, name in enumerate(COLOURS)}
    query = prometheus.Dataquery().expr(expr).legend_format("{{deployment}}")
    return _panel(statetimeline.Panel(), "Status", query, 24).mappings([model.ValueMap(options=names)])


def _incidents(selector: str) -> Any:
    labels = "deployment, verdict, confidence, culprits, known_bug, incident, instance"
    return _table("Open incidents", f"stallscope_incident_info{selector}", labels, "None", 24)


def _dashboard(title: str, uid: str, panels: list[Any]) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("stallscope").type(model.DashboardLinkType.DASHBOARDS).tags(["stallscope"])
    built = dashboard.Dashboard(title).uid(uid).tags(["stallscope"]).refresh("10s").time("now-1h", "now").link(others)
    built.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for panel in panels:
        built.with_panel(panel)
    return built


def fleet() -> dashboard.Dashboard:
    steps = 'max by (deployment) (rate(stallscope_steps_total{kind="real"}[$__rate_interval]))'
    panels = [
        _status(""),
        _incidents(""),
        _graph("Real steps", steps, "{{deployment}}", "ops"),
        _graph(
            "Incidents in the last hour", "sum by (verdict) (increase(stallscope_incidents_total[1h]))", "{{verdict}}"
        ),
        _table("Deployments", "stallscope_deployment_info", "deployment, vllm_version, phase", "None in sight", 8),
        _table("Patches", "stallscope_patch", "deployment, id, state", "None", 8),
        _graph("Sources that work", "avg by (source) (stallscope_source_up)", "{{source}}", "percentunit", 8),
    ]
    return _dashboard("stallscope: fleet", "stallscope-fleet", panels)


def deployment() -> dashboard.Dashboard:
    rank, in_group = "{{process}}", "{{process}} {{group}}"
    quiet = f"time() - stallscope_last_progress_timestamp_seconds{ONE}"
    panels = [
        _status(', deployment="$deployment"'),
        _incidents(ONE),
        _graph("Steps", f"rate(stallscope_steps_total{ONE}[$__rate_interval])", "{{process}} {{kind}}", "ops"),
        _graph("Collectives", f"rate(stallscope_collectives_total{ONE}[$__rate_interval])", in_group, "ops"),
        _graph("Collectives behind the foremost rank", f"stallscope_sequence_lag{ONE}", in_group, span=8),
        _graph("Time since the last progress", quiet, rank, "s", 8),
        _graph("Unfinished requests", f"stallscope_unfinished_requests{ONE}", rank, span=8),
        _graph("GPU utilisation", f"stallscope_gpu_utilization_ratio{ONE}", rank, "percentunit", 8),
        _graph("GPU memory activity", f"stallscope_gpu_memory_activity_ratio{ONE}", rank, "percentunit", 8),
        _graph("GPU power", f"stallscope_gpu_power_watts{ONE}", rank, "watt", 8),
        _graph("GPU marks behind the host", f"stallscope_device_lag{ONE}", rank, span=8),
        _graph("GPU throttling", f"stallscope_gpu_throttled{ONE}", "{{process}} {{reason}}", span=8),
        _graph("GPU Xid errors", f"stallscope_gpu_xid_errors_total{ONE}", "{{process}} Xid {{xid}}", span=8),
    ]
    names = dashboard.QueryVariable("deployment").label("Deployment").datasource(SOURCE)
    names.query("label_values(stallscope_status, deployment)").refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return _dashboard("stallscope: deployment", "stallscope-deployment", panels).with_variable(names)


def files() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=1)
    return {f"{make.__name__}.json": encoder.encode(make().build()) + "\n" for make in (fleet, deployment)}


if __name__ == "__main__":
    for file, content in files().items():
        (Path(__file__).with_name("grafana") / file).write_text(content)
