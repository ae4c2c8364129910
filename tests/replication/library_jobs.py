"""The jobs that the rq and Celery workers of test_libraries.py run."""

import os

import celery

app = celery.Celery(broker=os.environ.get("JOBS_URL"), backend=os.environ.get("JOBS_URL"))


def record(path, name):
    with open(path, "a") as file:
        file.write(name + "\n")
    return name.upper()


app.task(name="record")(record)
