# GRAFANA_PASSWORD=... docker compose up, once the image is built: see ../docker/Dockerfile.
name: trainvitals

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  daemon:
    <<: *confined
    image: trainvitals:0.2.0
    # It is built here, and no registry's image of that name is ours.
    pull_policy: never
    read_only: true
    environment:
      # Trainers are other users, in the group 10001.
      TRAINVITALS_SHARED: "1"
    volumes:
      # A trainer's container mounts this too.
      - socket:/run/trainvitals
      - archive:/var/lib/trainvitals
    # Time to complete the archive.
    stop_grace_period: 30s

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - ./targets:/etc/prometheus/targets:ro
      - prometheus:/prometheus
    # On loopback, as are the others: only Grafana has a login.
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    <<: *confined
    image: prom/alertmanager:v0.28.1
    volumes:
      - ../prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      # The provisioning files read these two.
      PROMETHEUS_URL: http://prometheus:9090
      DASHBOARDS_DIR: /etc/trainvitals/dashboards
    volumes:
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/dashboards:/etc/trainvitals/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  socket:
    # In memory, since the trainers' rings lie beside the socket.
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: uid=10001,gid=10001,mode=3770,size=512m
  archive:
  prometheus:
  alertmanager:
  grafana:
