# First: kubectl create secret generic stallscope --from-literal=token=$(openssl rand -hex 16)
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [vllm.yaml]
components: [../base]
images:
  - {name: stallscope, newName: registry.example/stallscope, newTag: 0.3.0}  # where you pushed docker/Dockerfile's image
