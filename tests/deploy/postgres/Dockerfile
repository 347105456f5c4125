# Stands in for the official PostgreSQL image, with the same user, folders and variables.
FROM debian
RUN groupadd --gid 999 postgres && useradd --uid 999 --gid 999 postgres \
    && apt-get update && apt-get install -y --no-install-recommends postgresql-15 \
    && install -d -o 999 -g 999 /var/lib/postgresql/data
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
COPY start.sh /
STOPSIGNAL SIGINT
ENTRYPOINT ["bash", "/start.sh"]
CMD ["postgres"]
