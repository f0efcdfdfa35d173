"""A shop that sends receipts, cancels unpaid orders, and reports each morning. It needs Django 6.

python manage.py migrate
python manage.py createsuperuser   # for the console, at http://localhost:8000/jobs/
gunicorn shop.wsgi --workers 3     # or `manage.py runserver`, beside `manage.py onbeat run`
curl -X POST localhost:8000/orders
curl -X POST localhost:8000/orders/1/pay
python manage.py onbeat runs
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
