"""Writes the Grafana dashboards in grafana/. Run `.venv/bin/python dashboards/generate.py` after changing this file."""

from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, statetimeline, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef, LegendDisplayMode, LegendPlacement
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
ONE = 'deployment="$deployment", instance=~"$instance"'
# From the best to the worst.
COLOURS = {"healthy": "green", "starting": "blue", "unknown": "gray", "degraded": "orange", "hung": "red"}
COLOURS["crashed"] = "dark-red"

TO_DEPLOYMENT = (
    "/d/stallscope-deployment?var-deployment={}&var-instance={}&${{datasource:queryparam}}&${{__url_time_range}}"
)
FROM_SERIES = TO_DEPLOYMENT.format("${__field.labels.deployment}", "${__field.labels.instance}")
FROM_ROW = TO_DEPLOYMENT.format("${__data.fields.deployment}", "${__data.fields.instance}")
TO_INCIDENT = "${__data.fields.page:raw}/?incident=${__data.fields.incident}"


def _panel(panel: Any, title: str, span: int, query: prometheus.Dataquery) -> Any:
    return panel.title(title).datasource(SOURCE).with_target(query.ref_id("A")).span(span).height(8)


def _graph(title: str, expr: str, legend: str, unit: str = "short", span: int = 12) -> Any:
    """Replicas share a deployment's name, so every legend ends in the instance."""
    query = prometheus.Dataquery().expr(expr).legend_format(f"{legend} {{{{instance}}}}".strip())
    below = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(LegendDisplayMode.LIST)
        .placement(LegendPlacement.BOTTOM)
    )
    return _panel(timeseries.Panel(), title, span, query).unit(unit).min(0).legend(below)


def _table(title: str, metric: str, labels: str, empty: str, span: int = 12) -> Any:
    query = prometheus.Dataquery().expr(f"group by ({labels}) ({metric})").instant().format(PromQueryFormat.TABLE)
    only_labels = model.DataTransformerConfig(
        id_val="organize", options={"excludeByName": {"Time": True, "Value": True}}
    )
    panel = _panel(table.Panel(), title, span, query).with_transformation(only_labels).no_value(empty)
    return _link_column(panel, "deployment", FROM_ROW)


def _link_column(panel: Any, column: str, url: str) -> Any:
    return panel.override_by_name(
        column, [model.DynamicConfigValue("links", [{"title": f"Open the {column}", "url": url}])]
    )


def _link_series(panel: Any) -> Any:
    return panel.data_links([dashboard.DashboardLink("Open the deployment").url(FROM_SERIES)])


def _status(selector: str) -> Any:
    ranked = (f'(stallscope_status{{status="{name}"{selector}}} == 1) * {n}' for n, name in enumerate(COLOURS))
    expr = f"sum by (deployment, instance) ({' or '.join(ranked)})"
    names = {str(n): model.ValueMappingResult(text=name, color=COLOURS[name]) for n, name in enumerate(COLOURS)}
    query = prometheus.Dataquery().expr(expr).legend_format("{{deployment}} {{instance}}")
    return _link_series(_panel(statetimeline.Panel(), "Status", 24, query).mappings([model.ValueMap(options=names)]))


def _incidents(selector: str) -> Any:
    """A target's label `page` says where a browser reaches it. Without one, its address does."""
    labels = "deployment, instance, pod, verdict, confidence, culprits, known_bug, fingerprint, incident, page"
    own, other = (f'stallscope_incident_info{{page{test}""{selector}}}' for test in ("!=", "="))
    with_page = f'{own} or label_replace({other}, "page", "http://$1", "instance", "(.*)")'
    return _link_column(_table("Open incidents", with_page, labels, "None", 24), "incident", TO_INCIDENT)


def _counts(title: str, columns: dict[str, str], span: int) -> Any:
    """A table with one column for each query. The first is a count, by which it is sorted, and the others are times."""
    panel = table.Panel().title(title).datasource(SOURCE).span(span).height(8).no_value("None")
    for name, expr in columns.items():
        panel.with_target(prometheus.Dataquery().expr(expr).instant().format(PromQueryFormat.TABLE).ref_id(name))
    count, *times = columns
    names = {"Value": count, **{f"Value #{name}": name for name in columns}}
    panel.with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
    options = {"excludeByName": {"Time": True}, "renameByName": names}
    panel.with_transformation(model.DataTransformerConfig(id_val="organize", options=options))
    for name in times:
        panel.override_by_name(name, [model.DynamicConfigValue("unit", "dateTimeAsIso")])
    return panel.sort_by([common.TableSortByFieldState().display_name(count).desc(True)])


def _causes() -> Any:
    """Each node of a deployment reports the same hang, so it counts runs."""
    began = 'last_over_time(stallscope_outage_timestamp_seconds{fingerprint!=""}[7d])'
    runs = f"min by (fingerprint, verdict, deployment, run) ({began})"
    columns = {
        "Count": f"count by (fingerprint, verdict) ({runs})",
        "First": f"1000 * min by (fingerprint, verdict) ({runs})",
        "Last": f"1000 * max by (fingerprint, verdict) ({runs})",
    }
    return _counts("Causes of hangs and crashes in the last 7 days", columns, 24)


def _causes_by(title: str, label: str, series: str) -> Any:
    """Counts each cause by a label of the series that its sidecar had at the same time."""
    causes = 'last_over_time(stallscope_incident_info{fingerprint!=""}[2m])'
    sidecar = "instance, pod, deployment"
    # Either side may change its labels within a step, and a join needs one side to be unique.
    one_cause = f"topk by ({sidecar}) (1, {causes})"
    joined = f"group by ({sidecar}, {label}) ({series}) * on ({sidecar}) group_left (fingerprint, run) {one_cause}"
    runs = f"group by (fingerprint, {label}, deployment, run) (last_over_time(({joined})[7d:2m]))"
    return _counts(title, {"Count": f"count by (fingerprint, {label}) ({runs})"}, 8)


def _what_causes_have_in_common() -> dashboard.Row:
    """Folded, since its queries read a week of samples."""
    blamed = "max_over_time(stallscope_local_culprits[2m]) > 0"
    nodes = f'label_replace({blamed}, "node", "$1", "instance", "(.*)")'
    nodes = f"max_over_time(stallscope_local_culprits{{node!=''}}[2m]) > 0 or on (instance, pod, deployment) {nodes}"
    culprits = "last_over_time(stallscope_culprit[2m])"
    gpus = (
        f"last_over_time(stallscope_gpu_utilization_ratio[5m]) and on (instance, pod, deployment, process) {culprits}"
    )
    row = dashboard.Row("Where each cause struck in the last 7 days")
    row.with_panel(_causes_by("vLLM releases", "vllm_version", "last_over_time(stallscope_deployment_info[2m])"))
    row.with_panel(_causes_by("Nodes of the culprits", "node", nodes))
    return row.with_panel(_causes_by("GPUs of the culprits", "uuid", gpus)).collapsed(True)


def _dashboard(title: str, uid: str, panels: list[Any]) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("stallscope").type(model.DashboardLinkType.DASHBOARDS).tags(["stallscope"])
    built = dashboard.Dashboard(title).uid(uid).tags(["stallscope"]).refresh("10s").time("now-1h", "now").link(others)
    built.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for panel in panels:
        built.with_panel(panel)
    return built


def fleet() -> dashboard.Dashboard:
    steps = 'min by (deployment, instance) (rate(stallscope_steps_total{kind="real"}[$__rate_interval]))'
    opened = "sum by (deployment, instance) (increase(stallscope_incidents_total[1h]))"
    ended = "sum by (deployment, instance, result) (increase(stallscope_terminations_total[1h])) > 0"
    works = "avg by (instance) (stallscope_source_up)"
    panels = [
        _status(""),
        _incidents(""),
        _causes(),
        _link_series(_graph("Steps with requests, on the slowest rank", steps, "{{deployment}}", "ops")),
        _link_series(
            _graph("Incidents and kills in the last hour", f"{opened} or {ended}", "{{deployment}} {{result}}")
        ),
        _table(
            "Deployments",
            "stallscope_deployment_info",
            "deployment, instance, vllm_version, phase",
            "No vLLM is reporting",
            8,
        ),
        _table("Patches", "stallscope_patch", "deployment, instance, id, state", "None", 8),
        _graph("Share of evidence sources that work", works, "", "percentunit", 8),
    ]
    return _dashboard("stallscope: fleet", "stallscope-fleet", panels).with_row(_what_causes_have_in_common())


def deployment() -> dashboard.Dashboard:
    rank, in_group, one = "{{process}}", "{{process}} {{group}}", f"{{{ONE}}}"
    in_step = f'label_replace(stallscope_step_requests{one}, "in", "in its step", "", "")'
    requests = f"stallscope_unfinished_requests{one} or {in_step}"
    panels = [
        _status(f", {ONE}"),
        _incidents(f", {ONE}"),
        _graph("Steps", f"rate(stallscope_steps_total{one}[$__rate_interval])", "{{process}} {{kind}}", "ops"),
        _graph("Collectives", f"rate(stallscope_collectives_total{one}[$__rate_interval])", in_group, "ops"),
        _graph("Collectives behind the leading rank", f"stallscope_sequence_lag{one}", in_group, span=8),
        _graph(
            "Time since the last progress", f"time() - stallscope_last_progress_timestamp_seconds{one}", rank, "s", 8
        ),
        _graph("Requests", requests, "{{process}} {{in}}", span=8),
    ]
    gpus = dashboard.Row("GPUs, if the sidecar can read them")
    for title, metric, legend, unit in (
        ("GPU utilisation", "gpu_utilization_ratio", rank, "percentunit"),
        ("GPU memory activity", "gpu_memory_activity_ratio", rank, "percentunit"),
        ("GPU power", "gpu_power_watts", rank, "watt"),
        ("GPU lag behind its rank, in device marks", "device_lag", rank, "short"),
        ("GPU throttling", "gpu_throttled", "{{process}} {{reason}}", "short"),
        ("GPU Xid errors", "gpu_xid_errors_total", "{{process}} Xid {{xid}}", "short"),
    ):
        gpus.with_panel(_graph(title, f"stallscope_{metric}{one}", legend, unit, 8))
    built = _dashboard("stallscope: deployment", "stallscope-deployment", panels).with_row(gpus.collapsed(True))
    built.with_variable(_variable("deployment", "stallscope_status"))
    instances = _variable("instance", 'stallscope_status{deployment="$deployment"}')
    return built.with_variable(instances.multi(True).include_all(True).all_value(".*"))


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.capitalize()).datasource(SOURCE)
    return variable.query(f"label_values({series}, {label})").refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def files() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=1)
    return {f"{make.__name__}.json": encoder.encode(make().build()) + "\n" for make in (fleet, deployment)}


if __name__ == "__main__":
    for file, content in files().items():
        (Path(__file__).with_name("grafana") / file).write_text(content)
