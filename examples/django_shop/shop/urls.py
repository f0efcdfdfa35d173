from django.contrib.auth.views import LoginView
from django.urls import include, path

from shop import views

urlpatterns = [
    path("orders", views.place),
    path("orders/<int:order_id>", views.show),
    path("orders/<int:order_id>/pay", views.pay),
    path("login", LoginView.as_view()),
    path("jobs/", include("onbeat.integrations.django.urls")),
]
