"""The project as a target of `onbeat run`, whose child processes start without Django."""

import os
import sys

import django
from django.apps import apps

from onbeat.integrations.django.scheduler import project_scheduler
from onbeat.integrations.django.settings import PATH_VARIABLE

if not apps.ready:
    sys.path[:0] = filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep))
    django.setup()

app = project_scheduler()
# Now, so that a mistake in a view is reported as a broken target, and not as a node's crash.
app._import_for_node()
