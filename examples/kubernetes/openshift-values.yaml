# Values for the chart: OpenShift gives each namespace's pods their ids.
podSecurityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}
