groups:
  - name: gpuprobe-daemon
    rules:
      - alert: GpuprobeDown
        expr: up{job=~".*gpuprobe.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "gpuprobe on {{ $labels.instance }} does not answer"
          description: Its GPUs are not watched, and fleet preflight leaves the host out.

      - alert: GpuprobeBackendDown
        expr: gpuprobe_backend_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.backend }} backend on {{ $labels.instance }} is down"
          description: Run `gpuprobe doctor` on the host for the cause and the fix.

      # Asks whether the time of the last poll moves, not how old it is, so a wrong clock cannot fire it.
      - alert: GpuprobeStaleData
        expr: |
          max without (backend) (changes(gpuprobe_backend_last_success_timestamp_seconds[3m])) == 0
          and max without (backend) (gpuprobe_backend_up) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The readings from {{ $labels.instance }} have stopped changing"
          description: Scrapes succeed, but no poll has finished for minutes. Look for a cache in between, or restart gpuprobe.

  - name: gpuprobe-health
    rules:
      - alert: GpuLost
        expr: gpuprobe_device_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} does not answer"
          description: Drain the host and read its kernel log. The card may need a reset or a power cycle.

      # A card that is gone after a reboot has no series at all. Slots are compared, since MIG slices come and go.
      # A backend that is down hides all of its cards, and has one alert of its own. amdgpu stands in for rocm.
      - alert: GpuMissing
        expr: |
          group by (job, instance, pci_bus_id) (last_over_time(gpuprobe_device_info{pci_bus_id!=""}[6h]))
          unless on (job, instance, pci_bus_id) gpuprobe_device_info
          and on (job, instance) gpuprobe_host_info
          unless on (job, instance) (
            gpuprobe_backend_up{backend!~"opencl|rocm"} == 0
            or (gpuprobe_backend_up{backend="rocm"} == 0 unless ignoring (backend) gpuprobe_backend_up{backend="amdgpu"})
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The GPU at {{ $labels.pci_bus_id }} on {{ $labels.instance }} is no longer listed"
          description: It was there within the last six hours. Check `gpuprobe doctor`, `lspci` and the kernel log.

      - alert: GpuUnhealthy
        expr: gpuprobe_device_healthy == 0 unless gpuprobe_device_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} cannot take work"
          description: Preflight places no job on it. `gpuprobe devices` on the host says why.

      # The slices of one card share its conditions and its index.
      - alert: GpuNeedsAttention
        expr: max without (uuid, level) (gpuprobe_device_condition{level="warning"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} reports {{ $labels.condition }}"
          description: It still takes work. `gpuprobe doctor` on the host names the fix.

      # A code's series starts at its first error, which increase() would miss, so the count is compared with the last
      # one seen, however long the scrapes failed. The error's own time catches one that follows a restart of the daemon.
      # 13, 31, 43 and 45 are left out: a job's own bug or its being killed causes them.
      - alert: GpuXidError
        expr: |
          gpuprobe_xid_errors_total{xid!~"13|31|43|45"} > 0 and (
            (gpuprobe_xid_errors_total unless gpuprobe_xid_errors_total == last_over_time(gpuprobe_xid_errors_total[7d] offset 15m))
            or gpuprobe_xid_last_timestamp_seconds > on (job, instance) group_left ()
              max by (job, instance) (gpuprobe_backend_last_success_timestamp_seconds) - 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} reported XID {{ $labels.xid }}"
          description: Run `dmesg | gpuprobe explain -` on the host.

      - alert: GpuUncorrectedEcc
        expr: increase(gpuprobe_ecc_errors_total{type="uncorrected"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} had an uncorrected memory error"
          description: Jobs that ran on it may have failed or be wrong. Drain and reset it.

      # A busy card sits at its power cap by design, so that reason is left out.
      - alert: GpuThrottled
        expr: avg_over_time(gpuprobe_throttle_active{reason=~".*(thermal|slowdown|brake|prochot).*"}[10m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is slowed by {{ $labels.reason }}"
          description: Check the host's cooling and power supply.

  - name: gpuprobe-links
    rules:
      # Links that were never connected are down too, so what counts is losing one.
      - alert: GpuInterconnectDown
        expr: gpuprobe_interconnect_links{state="up"} < max_over_time(gpuprobe_interconnect_links{state="up"}[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has lost an {{ $labels.kind }} link"
          description: Jobs on several GPUs will slow down or hang. Drain the host and reset its cards.

      # A link repairs the other kinds of error by itself.
      - alert: GpuInterconnectErrors
        expr: increase(gpuprobe_interconnect_errors_total{type=~".*recovery|uncorrected"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has {{ $labels.kind }} errors ({{ $labels.type }})"
          description: If they go on, drain the host and check its bridges or baseboard.

      - alert: GpuPcieReplays
        expr: increase(gpuprobe_pcie_replays_total[10m]) > 100
        labels: {severity: warning}
        annotations:
          summary: "The PCIe link of GPU {{ $labels.gpu }} on {{ $labels.instance }} keeps sending packets again"
          description: Seat the card again, and check its riser.

      # An idle card may narrow its link to save power.
      - alert: GpuPcieLinkNarrow
        expr: gpuprobe_pcie_link_width < gpuprobe_pcie_max_link_width unless gpuprobe_utilization_ratio < 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} works on only {{ $value }} PCIe lanes"
          description: Unless its slot is that narrow, seat the card again.

  - name: gpuprobe-memory
    rules:
      - alert: GpuMemoryNearlyFull
        expr: gpuprobe_memory_free_bytes / gpuprobe_memory_total_bytes < 0.05
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory free"
          description: A job that grows will fail. This is normal for a framework that takes its pool at start.

      - alert: GpuIdleButHeld
        expr: |
          gpuprobe_memory_used_bytes > 0.1 * gpuprobe_memory_total_bytes
          and max_over_time(gpuprobe_utilization_ratio[10m]) < 0.02
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has been idle for an hour with {{ $value | humanize1024 }}B held"
          description: The host dashboard, or `gpuprobe devices` on the host, shows who holds it.

  # One sample a minute, so sum_over_time(RECORD[7d]) / 60 is the week's GPU-hours. A host that two jobs scrape counts once.
  - name: gpuprobe-accounting
    interval: 1m
    rules:
      - record: tenant:gpuprobe_gpus_held:sum
        expr: sum by (instance, user, pod, slurm_job) (max without (job) (gpuprobe_tenant_gpus))

      - record: tenant:gpuprobe_gpus_idle:sum
        expr: |
          sum by (instance, user, pod, slurm_job) (
            max without (job) (gpuprobe_tenant_gpus and max_over_time(gpuprobe_tenant_utilization_ratio[15m]) < 0.02)
          )
