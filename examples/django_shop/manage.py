"""A shop that cancels unpaid orders, and reports each morning.

python manage.py migrate
gunicorn shop.wsgi --workers 3     # or `manage.py runserver`, beside `manage.py onbeat run`
curl -X POST localhost:8000/orders
python manage.py onbeat runs
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
