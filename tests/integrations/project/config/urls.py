from django.contrib.auth import get_user_model, login
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_protect


@csrf_protect  # As on Django's own view, where it renews the token.
def log_in(request, name):
    login(request, get_user_model().objects.get(username=name))
    return HttpResponse()


urlpatterns = [
    path("as/<name>", log_in),
    path("ops/jobs/", include("onbeat.integrations.django.urls")),
]
