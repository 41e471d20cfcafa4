# Tests of the alert rules. Run them with `promtool test rules tests/alerts_test.yaml`.
rule_files: [../deploy/alerts.yaml]
tests:
  # The first two instances have the samples of vLLM 0.35.0 on the emulator: restored, and with another --max-model-len.
  - interval: 1m
    input_series:
      - {series: 'medusa_start_restored{job="llm",instance="restored"}', values: 1x30}
      - {series: 'medusa_start_stages{outcome="always_runs",job="llm",instance="restored"}', values: 1x30}
      - {series: 'medusa_start_stages{outcome="miss",job="llm",instance="restored"}', values: 0x30}
      - {series: 'medusa_start_stages{outcome="restored",job="llm",instance="restored"}', values: 11x30}
      - {series: 'medusa_start_seconds{job="llm",instance="restored"}', values: 54.48x30}
      - {series: 'medusa_start_phase_seconds{phase="launch",job="llm",instance="restored"}', values: 38.162x30}
      - {series: 'medusa_start_phase_seconds{phase="weights",job="llm",instance="restored"}', values: 6.623x30}
      - {series: 'medusa_start_phase_seconds{phase="stages",job="llm",instance="restored"}', values: 6.548x30}
      - {series: 'medusa_start_phase_seconds{phase="rest",job="llm",instance="restored"}', values: 3.147x30}
      - {series: 'vllm:num_requests_running{engine="0",model_name="model",job="llm",instance="restored"}', values: 0x30}
      - {series: 'medusa_start_restored{job="llm",instance="stale"}', values: 0x30}
      - {series: 'medusa_start_miss{reason="config_changed",job="llm",instance="stale"}', values: 1x30}
      - {series: 'medusa_start_stages{outcome="always_runs",job="llm",instance="stale"}', values: 0x30}
      - {series: 'medusa_start_stages{outcome="miss",job="llm",instance="stale"}', values: 12x30}
      - {series: 'medusa_start_stages{outcome="restored",job="llm",instance="stale"}', values: 0x30}
      - {series: 'medusa_start_seconds{job="llm",instance="stale"}', values: 246.51x30}
      - {series: 'medusa_start_phase_seconds{phase="launch",job="llm",instance="stale"}', values: 40.79x30}
      - {series: 'medusa_start_phase_seconds{phase="weights",job="llm",instance="stale"}', values: 7.528x30}
      - {series: 'medusa_start_phase_seconds{phase="stages",job="llm",instance="stale"}', values: 195.821x30}
      - {series: 'medusa_start_phase_seconds{phase="rest",job="llm",instance="stale"}', values: 2.372x30}
      - {series: 'vllm:num_requests_running{engine="0",model_name="model",job="llm",instance="stale"}', values: 0x30}
      - {series: 'medusa_start_miss{reason="peer_miss",job="llm",instance="two-ranks"}', values: 1x30}
      - {series: 'medusa_start_miss{reason="out_of_memory",job="llm",instance="two-ranks"}', values: 1x30}
      - {series: 'medusa_start_miss{reason="peer_miss",job="llm",instance="two-hosts"}', values: 1x30}
      - {series: 'vllm:num_requests_running{engine="0",model_name="model",job="llm",instance="no-plugin"}', values: 0x30}
      - {series: 'vllm:num_requests_running{engine="0",model_name="model",job="other",instance="never-used"}', values: 0x30}
      - {series: 'vllm:num_requests_running{engine="0",job="llm",app="other",instance="other-app"}', values: 0x30}
      - {series: 'vllm:num_requests_running{engine="0",job="llm",namespace="other",instance="other-team"}', values: 0x30}
    alert_rule_test:
      - eval_time: 1m
        alertname: MedusaStartNotRestored
        exp_alerts:
          - exp_labels: {severity: warning, job: llm, instance: stale, reason: config_changed}
            exp_annotations:
              summary: "stale was not fully restored: config_changed"
              description: &advice >-
                The engine's log has a line with "medusa:" and "normally", which names the cause and the remedy.
                After an upgrade or a change of flags, run `medusa capture` again.
          - exp_labels: {severity: warning, job: llm, instance: two-ranks, reason: out_of_memory}
            exp_annotations:
              summary: "two-ranks was not fully restored: out_of_memory"
              description: *advice
          - exp_labels: {severity: warning, job: llm, instance: two-hosts, reason: peer_miss}
            exp_annotations:
              summary: "two-hosts was not fully restored: peer_miss"
              description: *advice
      - eval_time: 15m
        alertname: MedusaStoppedReporting
        exp_alerts:
          - exp_labels: {severity: warning, job: llm, instance: no-plugin}
            exp_annotations:
              summary: no-plugin started without Medusa
              description: >-
                Other starts of this job have used Medusa within a day. Check that the image has Medusa's Python
                package, that the command begins with `medusa run`, and that MEDUSA_DISABLE is not set.
