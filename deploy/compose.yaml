# Two nodes and a console, on a store that you already have. The variables come from your shell, or
# from a file .env beside this one.
name: shop

x-onbeat: &onbeat
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    additional_contexts:
      onbeat: ${ONBEAT_SOURCE:?give the path of a clone of onbeat, or its git URL}
  restart: unless-stopped

services:
  worker:
    <<: *onbeat
    # Docker does not restart an unhealthy container, so --processes replaces a stalled node.
    command: [run, "shop:app", --processes, "1", --health, "0.0.0.0:8643", --shutdown-grace, 25s]
    environment:
      ONBEAT_STORE: ${ONBEAT_STORE:?give the URL of the store}
      ONBEAT_METRICS_TOKEN: ${ONBEAT_METRICS_TOKEN:?give a token for Prometheus}
    # At least --shutdown-grace plus 15 s. Docker's own 10 s would kill handlers at work.
    stop_grace_period: 45s
    deploy:
      replicas: 2

  console:
    <<: *onbeat
    command: [console, --bind, "0.0.0.0:8643"]
    environment:
      ONBEAT_STORE: ${ONBEAT_STORE:?give the URL of the store}
      ONBEAT_METRICS_TOKEN: ${ONBEAT_METRICS_TOKEN:?give a token for Prometheus}
      ONBEAT_TOKEN: ${ONBEAT_TOKEN:?give a token for operators}
    # Only on loopback, because the console has no TLS. Inside, the image's health check needs 8643.
    ports: ["127.0.0.1:8642:8643"]
