"""What a sidecar would have suspected of a deployment that ended unseen, from the waits that its journals hold."""

from dataclasses import replace

from stallscope.rules.scene import Scene


def last_moment(scene: Scene) -> Scene:
    """The deployment just before it began to end."""
    deployment = scene.now
    at = min(scene.graph.ended_at, max(process.heartbeat for process in deployment.processes))
    living = tuple(
        process._replace(
            alive=True,
            marks=(),
            wait=scene.graph.waits.get(process.name),
            broken_wait=None,
            progress=min(process.progress, process.heartbeat),
        )
        for process in deployment.processes
    )
    return Scene(replace(deployment, processes=living, taken=at), limits=scene.limits)
