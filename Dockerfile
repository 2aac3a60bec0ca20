# Any Debian-like image with Python 3.11 or later will do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/tokenweir
WORKDIR /source
COPY . .
RUN /opt/tokenweir/bin/pip install --no-cache-dir --constraint constraints.txt '.[otel]' \
    && /opt/tokenweir/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
# A volume that is mounted on /cache takes this folder's owner.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache tokenweir \
    && install --directory --owner tokenweir --group tokenweir /cache
COPY --from=build /opt/tokenweir /opt/tokenweir
ENV PATH=/opt/tokenweir/bin:$PATH \
    HF_HOME=/cache \
    TOKENWEIR_HOST=0.0.0.0 \
    TOKENWEIR_PORT=8400
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8400

# The start period covers the first download of a model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-c", "\
import http.client, os; \
gateway = http.client.HTTPConnection('127.0.0.1', int(os.environ['TOKENWEIR_PORT'])); \
gateway.request('GET', '/ready'); \
raise SystemExit(gateway.getresponse().status != 200)"]

# No shell stands between the engine and the gateway, so SIGTERM reaches it.
ENTRYPOINT ["tokenweir"]
CMD ["serve"]
