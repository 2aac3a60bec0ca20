# kubectl create secret generic tokenweir --from-file=keys=FILE   # one key on each line
# kubectl create secret generic valkey --from-literal=password=$(openssl rand -hex 24)
# kubectl apply -k deploy/base
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - model-servers.yaml
  - valkey.yaml

# The ConfigMap keeps its name, so it changes in place, and the running gateways read it again.
configMapGenerator:
  - name: tokenweir
    files: [config.yaml]
    options: {disableNameSuffixHash: true}

# Build the Dockerfile, push the image, and name it here.
images:
  - name: tokenweir
    newName: registry.example.com/tokenweir
    newTag: 0.3.0
