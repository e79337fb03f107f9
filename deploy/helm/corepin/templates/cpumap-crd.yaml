{{- /*
A template, because helm upgrade never installs what is in crds/. Only one release can own it, so a second one leaves
it to the first.
*/}}
{{- if include "corepin.cpuMap" . }}
{{- $existing := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "cpumaps.corepin.nri" }}
{{- $annotations := dig "metadata" "annotations" dict $existing }}
{{- $owner := list (get $annotations "meta.helm.sh/release-namespace") (get $annotations "meta.helm.sh/release-name") }}
{{- if or (not $existing) (deepEqual $owner (list .Release.Namespace .Release.Name)) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cpumaps.corepin.nri
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
spec:
  group: corepin.nri
  scope: Cluster
  names: {kind: CpuMap, plural: cpumaps, singular: cpumap}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Free, type: integer, jsonPath: .status.summary.freeCpus}
        - {name: Exclusive, type: integer, jsonPath: .status.summary.exclusiveCpus}
        - {name: Largest, type: integer, jsonPath: .status.summary.largestSingleNodeRequest}
        - {name: Waiting, type: integer, jsonPath: .status.summary.waitingContainers}
        - {name: Unpinned, type: integer, jsonPath: .status.summary.unpinnedContainers}
        - {name: Incomplete, type: integer, jsonPath: .status.summary.incompleteContainers}
        - {name: Troubles, type: string, jsonPath: .status.summary.troubles}
        - {name: Version, type: string, jsonPath: .status.version, priority: 1}
        - {name: Runtime, type: string, jsonPath: .status.runtime, priority: 1}
      schema:
        openAPIV3Schema:
          description: Who has which CPU on the Node of the same name. corepin writes it, and nothing acts on it.
          type: object
          properties:
            status:
              type: object
              # Nodes run different releases during an upgrade, and a newer one may add keys.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                state: {type: string, description: "active, connecting, standby, unpinned or stopped."}
                version: {type: string, description: corepin's version.}
                summary:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    freeCpus: {type: integer, description: How many CPUs can still be granted.}
                    exclusiveCpus: {type: integer, description: How many CPUs pinned containers hold.}
                    largestSingleNodeRequest:
                      type: integer
                      description: The most CPUs that one more container could get on a single NUMA node.
                    waitingContainers: {type: integer, description: How many containers were refused and still ask.}
                    unpinnedContainers: {type: integer, description: How many should be pinned and run in the shared pool.}
                    incompleteContainers: {type: integer, description: How many lack corepin's variables or mounts.}
                    troubles: {type: string, description: The kinds of the node's present troubles.}
{{- end }}
{{- end }}
