# An image of your application, whose Scheduler is `shop:app`. Build it in the application's folder:
#
#   docker build --file deploy/Dockerfile --build-context onbeat=SOURCE --tag shop .
#
# SOURCE is a clone of onbeat, or its git URL with #COMMIT. It takes the place of this empty stage.
FROM scratch AS onbeat

FROM python:3.13-slim AS build
ARG EXTRAS=postgres,web,metrics
COPY --from=onbeat pyproject.toml README.md LICENSE /onbeat/
COPY --from=onbeat src /onbeat/src
COPY requirements.txt /requirements.txt
RUN python -m venv /venv \
    && /venv/bin/pip install --no-cache-dir "/onbeat[${EXTRAS}]" --requirement /requirements.txt

FROM python:3.13-slim
# tini passes signals on, and reaps the processes that command jobs leave behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 onbeat
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1 ONBEAT_LOG_FORMAT=json
WORKDIR /app
COPY . .
USER 10001
EXPOSE 8643
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8643); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "onbeat"]
# `docker stop` allows only 10 s, so start the container with --stop-timeout 45.
CMD ["run", "shop:app", "--processes", "1", "--health", "0.0.0.0:8643", "--shutdown-grace", "25s"]
