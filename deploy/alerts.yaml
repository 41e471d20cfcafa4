# Prometheus rules for engines that start under `medusa run`. Such an engine serves correctly whether or not it
# restored, so these are warnings: its next start will be slow too. docs/deploy/troubleshooting.md explains each reason.
groups:
  - name: medusa
    rules:
      - alert: MedusaStartNotRestored
        # When one rank misses, the others report peer_miss. That is shown only if the first is on another host.
        expr: |
          medusa_start_miss{reason!="peer_miss"} == 1
            or ignoring (reason) medusa_start_miss == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} was not fully restored: {{ $labels.reason }}"
          description: >-
            The engine's log has a line with "medusa:" and "normally", which names the cause and the remedy.
            After an upgrade or a change of flags, run `medusa capture` again.

      - alert: MedusaStoppedReporting
        # vLLM and SGLang export these two whenever they serve metrics. Engines that never used Medusa are left out.
        # On Kubernetes all pods may share one job, so `namespace` and `app` tell deployments apart where they exist.
        expr: |
          count by (job, namespace, app, instance) ({__name__=~"vllm:num_requests_running|sglang:num_running_reqs"})
            unless on (job, instance) medusa_start_restored
            and on (job, namespace, app) max_over_time(medusa_start_restored[1d])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} started without Medusa"
          description: >-
            Other starts of this job have used Medusa within a day. Check that the image has Medusa's Python
            package, that the command begins with `medusa run`, and that MEDUSA_DISABLE is not set.
