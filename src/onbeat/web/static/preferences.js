// The theme and the time zone. They are cookies, so that the server renders a page right at once.

const YEAR_SECONDS = 365 * 86_400;

/** Whether the server had been told another zone, or none. */
export function tellZone() {
  return remember("onbeat_zone", Intl.DateTimeFormat().resolvedOptions().timeZone ?? "UTC");
}

export function chooseTheme(theme) {
  document.documentElement.dataset.theme = theme;
  remember("onbeat_theme", theme);
}

function remember(name, value) {
  const pair = `${name}=${encodeURIComponent(value)}`;
  const isNew = !document.cookie.split("; ").includes(pair);
  const path = document.documentElement.dataset.root || "/";
  document.cookie = `${pair}; path=${path}; max-age=${YEAR_SECONDS}; samesite=lax`;
  return isNew;
}
