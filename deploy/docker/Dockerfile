# The daemon alone, without torch. From the top of a checkout:
#   docker build -f deploy/docker/Dockerfile -t trainvitals:0.2.0 .
FROM python:3.11-slim AS build
WORKDIR /source
# .dockerignore lists what comes in.
COPY . .
RUN python -m venv /opt/trainvitals && /opt/trainvitals/bin/pip install --no-cache-dir .

FROM python:3.11-slim
COPY --from=build /opt/trainvitals /opt/trainvitals
# A named volume takes its owner and mode from these. The first is as a daemon for several users needs it.
RUN useradd --uid 10001 --user-group --no-create-home trainvitals \
    && install -d -o 10001 -g 10001 -m 3770 /run/trainvitals \
    && install -d -o 10001 -g 10001 -m 0750 /var/lib/trainvitals
ENV PATH=/opt/trainvitals/bin:$PATH
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /var/lib/trainvitals
# Metrics, and other nodes' daemons if it is given --listen.
EXPOSE 9877 9878
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9877); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
# No shell, so that SIGTERM reaches the daemon, which then completes its archive.
ENTRYPOINT ["trainvitals"]
CMD ["daemon", "--endpoint=ipc:///run/trainvitals/daemon.sock", "--archive=/var/lib/trainvitals", "--metrics=0.0.0.0:9877"]
