# promtool test rules alerts.test.yml
#
# Each test lists everything that fires, so the series that look alike but are harmless are tested too.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that stays down, not one that restarts, nor another exporter
    interval: 1m
    input_series:
      - {series: 'up{job="gpuprobe", instance="down"}', values: 1 0x10}
      - {series: 'up{job="gpuprobe", instance="restarts"}', values: 1x5 0 0 0 1}
      - {series: 'up{job="node", instance="other"}', values: 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, gpu) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="GpuprobeDown", instance="down"}', value: 1}

  - name: a backend that is down is not called stale too
    interval: 1m
    input_series:
      - {series: 'gpuprobe_backend_up{instance="down", backend="nvml"}', values: 1 0x10}
      - {series: 'gpuprobe_backend_last_success_timestamp_seconds{instance="down", backend="nvml"}', values: 0x10}
      - {series: 'gpuprobe_backend_up{instance="blip", backend="nvml"}', values: 1x8 0 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="GpuprobeBackendDown", instance="down"}', value: 1}

  - name: a frozen page, not a wrong clock, nor limits that are read once
    interval: 1m
    input_series:
      - {series: 'gpuprobe_backend_up{instance="frozen", backend="nvml"}', values: 1x10}
      - {series: 'gpuprobe_backend_last_success_timestamp_seconds{instance="frozen", backend="nvml"}', values: 0 60x10}
      - {series: 'gpuprobe_backend_up{instance="skewed", backend="nvml"}', values: 1x10}
      - {series: 'gpuprobe_backend_last_success_timestamp_seconds{instance="skewed", backend="nvml"}', values: -9000+60x10}
      - {series: 'gpuprobe_backend_up{instance="skewed", backend="opencl"}', values: 1x10}
      - {series: 'gpuprobe_backend_last_success_timestamp_seconds{instance="skewed", backend="opencl"}', values: -9000x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="GpuprobeStaleData", instance="frozen"}', value: 1}

  - name: a lost card and an unhealthy one fire one alert each
    interval: 1m
    input_series:
      - {series: 'gpuprobe_device_up{gpu="0"}', values: 1 0x5}
      - {series: 'gpuprobe_device_healthy{gpu="0"}', values: 1 0x5}
      - {series: 'gpuprobe_device_up{gpu="1"}', values: 1x5}
      - {series: 'gpuprobe_device_healthy{gpu="1"}', values: 1 0x5}
      - {series: 'gpuprobe_device_up{gpu="2"}', values: 1x5}
      - {series: 'gpuprobe_device_healthy{gpu="2"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="GpuLost", gpu="0"}', value: 1}
          - {labels: '{alertname="GpuUnhealthy", gpu="1"}', value: 1}

  - name: an empty slot, not a card that is sliced anew, nor a host that is off
    interval: 1m
    input_series:
      - {series: 'gpuprobe_host_info{instance="a"}', values: 1x20}
      - {series: 'gpuprobe_device_info{instance="a", uuid="a", pci_bus_id="0000:01:00.0"}', values: 1 1 stale}
      - {series: 'gpuprobe_device_info{instance="a", uuid="b", pci_bus_id="0000:02:00.0"}', values: 1 1 stale}
      - {series: 'gpuprobe_device_info{instance="a", uuid="slice", pci_bus_id="0000:02:00.0"}', values: _ _ 1x18}
      - {series: 'gpuprobe_host_info{instance="off"}', values: 1 1 stale}
      - {series: 'gpuprobe_device_info{instance="off", uuid="c", pci_bus_id="0000:01:00.0"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: GpuMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, pci_bus_id: "0000:01:00.0", severity: critical}
            exp_annotations:
              summary: The GPU at 0000:01:00.0 on a is no longer listed
              description: It was there within the last six hours. Check `gpuprobe doctor`, `lspci` and the kernel log.

  - name: a first XID and a repeated one, not an old one, nor a job's own fault
    interval: 1m
    input_series:
      - {series: 'gpuprobe_xid_errors_total{gpu="first", xid="79"}', values: _x25 1x30}
      - {series: 'gpuprobe_xid_errors_total{gpu="again", xid="48"}', values: 1x24 2x30}
      - {series: 'gpuprobe_xid_errors_total{gpu="old", xid="48"}', values: 3x55}
      - {series: 'gpuprobe_xid_errors_total{gpu="bug", xid="13"}', values: _x25 1+1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuXidError", gpu="first"}', value: 1}
          - {labels: '{alertname="GpuXidError", gpu="again"}', value: 1}
      - {expr: *firing, eval_time: 50m, exp_samples: []}

  - name: an uncorrected error, not corrected ones, nor a counter that is reset
    interval: 1m
    input_series:
      - {series: 'gpuprobe_ecc_errors_total{gpu="0", type="uncorrected"}', values: 0 0 1 1}
      - {series: 'gpuprobe_ecc_errors_total{gpu="1", type="corrected"}', values: 0+9x3}
      - {series: 'gpuprobe_ecc_errors_total{gpu="2", type="uncorrected"}', values: 2 2 0 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="GpuUncorrectedEcc", gpu="0"}', value: 1}

  - name: lasting heat, not a spike, nor the power cap
    interval: 1m
    input_series:
      - {series: 'gpuprobe_throttle_active{gpu="hot", reason="sw_thermal"}', values: 0 1 1 0 1x16}
      - {series: 'gpuprobe_throttle_active{gpu="spike", reason="sw_thermal"}', values: 0x15 1 1 0 0 0}
      - {series: 'gpuprobe_throttle_active{gpu="busy", reason="sw_power_cap"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuThrottled", gpu="hot"}', value: 1}

  - name: a full card, not one whose free memory is unknown
    interval: 1m
    input_series:
      - {series: 'gpuprobe_memory_free_bytes{gpu="full"}', values: 2x20}
      - {series: 'gpuprobe_memory_total_bytes{gpu="full"}', values: 100x20}
      - {series: 'gpuprobe_memory_free_bytes{gpu="roomy"}', values: 6x20}
      - {series: 'gpuprobe_memory_total_bytes{gpu="roomy"}', values: 100x20}
      - {series: 'gpuprobe_memory_total_bytes{gpu="unknown"}', values: 100x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuMemoryNearlyFull", gpu="full"}', value: 1}

  - name: memory held on an idle card, not on one that works now and then, nor on an empty one
    interval: 1m
    input_series:
      - {series: 'gpuprobe_memory_total_bytes{instance="a", gpu="0"}', values: 85899345920x80}
      - {series: 'gpuprobe_memory_used_bytes{instance="a", gpu="0"}', values: 21474836480x80}
      - {series: 'gpuprobe_utilization_ratio{instance="a", gpu="0"}', values: 0x80}
      - {series: 'gpuprobe_memory_total_bytes{instance="a", gpu="1"}', values: 100x80}
      - {series: 'gpuprobe_memory_used_bytes{instance="a", gpu="1"}', values: 90x80}
      - {series: 'gpuprobe_utilization_ratio{instance="a", gpu="1"}', values: 0x40 0.8 0x39}
      - {series: 'gpuprobe_memory_total_bytes{instance="a", gpu="2"}', values: 100x80}
      - {series: 'gpuprobe_memory_used_bytes{instance="a", gpu="2"}', values: 1x80}
      - {series: 'gpuprobe_utilization_ratio{instance="a", gpu="2"}', values: 0x80}
    alert_rule_test:
      - alertname: GpuIdleButHeld
        eval_time: 75m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", severity: info}
            exp_annotations:
              summary: GPU 0 on a has been idle for an hour with 20GiB held
              description: The host dashboard, or `gpuprobe devices` on the host, shows who holds it.

  - name: an old XID stays quiet after a gap in scrapes, but not one from the gap, nor one that follows a restart
    interval: 1m
    input_series:
      - {series: 'gpuprobe_xid_errors_total{gpu="old", xid="48"}', values: 1x20 _x59 1x10}
      - {series: 'gpuprobe_xid_errors_total{gpu="gap", xid="48"}', values: 1x20 _x59 2x10}
      - {series: 'gpuprobe_xid_errors_total{gpu="restart", xid="48"}', values: 1x20 _x59 1x10}
      - {series: 'gpuprobe_xid_last_timestamp_seconds{gpu="old", xid="48"}', values: 0x20 _x59 0x10}
      - {series: 'gpuprobe_xid_last_timestamp_seconds{gpu="restart", xid="48"}', values: 0x20 _x59 4800x10}
      - {series: 'gpuprobe_backend_last_success_timestamp_seconds{backend="nvml"}', values: 0+60x90}
    promql_expr_test:
      - expr: *firing
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="GpuXidError", gpu="gap"}', value: 1}
          - {labels: '{alertname="GpuXidError", gpu="restart"}', value: 1}

  - name: a backend that is down fires once and not for each card, unless another still lists the cards
    interval: 1m
    input_series:
      - {series: 'gpuprobe_host_info{instance="down"}', values: 1x20}
      - {series: 'gpuprobe_backend_up{instance="down", backend="nvml"}', values: 1 1 0x18}
      - {series: 'gpuprobe_device_info{instance="down", pci_bus_id="0000:01:00.0"}', values: 1 1 stale}
      - {series: 'gpuprobe_device_info{instance="down", pci_bus_id="0000:02:00.0"}', values: 1 1 stale}
      - {series: 'gpuprobe_host_info{instance="amd"}', values: 1x20}
      - {series: 'gpuprobe_backend_up{instance="amd", backend="rocm"}', values: 0x20}
      - {series: 'gpuprobe_backend_up{instance="amd", backend="amdgpu"}', values: 1x20}
      - {series: 'gpuprobe_device_info{instance="amd", pci_bus_id="0000:01:00.0"}', values: 1 1 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuprobeBackendDown", instance="down"}', value: 1}
          - {labels: '{alertname="GpuprobeBackendDown", instance="amd"}', value: 1}
          - {labels: '{alertname="GpuMissing", instance="amd"}', value: 1}

  - name: a warning fires once for a card's slices, and a note not at all
    interval: 1m
    input_series:
      - {series: 'gpuprobe_device_condition{gpu="0", uuid="a", condition="row_remap_pending", level="warning"}', values: 1x10}
      - {series: 'gpuprobe_device_condition{gpu="0", uuid="b", condition="row_remap_pending", level="warning"}', values: 1x10}
      - {series: 'gpuprobe_device_condition{gpu="1", condition="row_remap_pending", level="warning"}', values: 0x10}
      - {series: 'gpuprobe_device_condition{gpu="2", condition="kfd_hidden", level="note"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GpuNeedsAttention", gpu="0"}', value: 1}

  - name: links that fail, not those that were never up, repair themselves or save power
    interval: 1m
    input_series:
      - {series: 'gpuprobe_interconnect_links{gpu="lost", state="up"}', values: 18 18 17x18}
      - {series: 'gpuprobe_interconnect_links{gpu="unbridged", state="up"}', values: 0x20}
      - {series: 'gpuprobe_interconnect_links{gpu="unbridged", state="down"}', values: 12x20}
      - {series: 'gpuprobe_interconnect_errors_total{gpu="retrained", type="recovery"}', values: 0x15 1x5}
      - {series: 'gpuprobe_interconnect_errors_total{gpu="repaired", type="crc"}', values: 0+1x20}
      - {series: 'gpuprobe_pcie_replays_total{gpu="noisy"}', values: 0+50x20}
      - {series: 'gpuprobe_pcie_replays_total{gpu="quiet"}', values: 900+1x20}
      - {series: 'gpuprobe_pcie_link_width{gpu="narrow"}', values: 4x20}
      - {series: 'gpuprobe_pcie_max_link_width{gpu="narrow"}', values: 16x20}
      - {series: 'gpuprobe_utilization_ratio{gpu="narrow"}', values: 1x20}
      - {series: 'gpuprobe_pcie_link_width{gpu="idle"}', values: 4x20}
      - {series: 'gpuprobe_pcie_max_link_width{gpu="idle"}', values: 16x20}
      - {series: 'gpuprobe_utilization_ratio{gpu="idle"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuInterconnectDown", gpu="lost"}', value: 1}
          - {labels: '{alertname="GpuInterconnectErrors", gpu="retrained"}', value: 1}
          - {labels: '{alertname="GpuPcieReplays", gpu="noisy"}', value: 1}
          - {labels: '{alertname="GpuPcieLinkNarrow", gpu="narrow"}', value: 1}

  - name: two hours on one and a half idle GPUs are three GPU-hours, however often they are scraped
    interval: 1m
    input_series:
      - {series: 'gpuprobe_tenant_gpus{job="a", gpu="0", user="ada"}', values: 1x119}
      - {series: 'gpuprobe_tenant_gpus{job="b", gpu="0", user="ada"}', values: 1x119}
      - {series: 'gpuprobe_tenant_utilization_ratio{job="a", gpu="0", user="ada"}', values: 0x119}
      - {series: 'gpuprobe_tenant_utilization_ratio{job="b", gpu="0", user="ada"}', values: 0x119}
      - {series: 'gpuprobe_tenant_gpus{job="a", gpu="1", user="ada"}', values: 0.5x119}
      - {series: 'gpuprobe_tenant_utilization_ratio{job="a", gpu="1", user="ada"}', values: 0x119}
      - {series: 'gpuprobe_tenant_gpus{job="a", gpu="1", user="bo"}', values: 0.5x119}
      - {series: 'gpuprobe_tenant_utilization_ratio{job="a", gpu="1", user="bo"}', values: 0.9x119}
    promql_expr_test:
      - expr: sum_over_time(tenant:gpuprobe_gpus_idle:sum[7d]) / 60
        eval_time: 119m
        exp_samples:
          - {labels: '{user="ada"}', value: 3}
      - expr: sum_over_time(tenant:gpuprobe_gpus_held:sum[7d]) / 60
        eval_time: 119m
        exp_samples:
          - {labels: '{user="ada"}', value: 3}
          - {labels: '{user="bo"}', value: 1}
