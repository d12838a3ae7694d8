// What was typed and not yet sent. It lasts as long as the tab, so a reload loses nothing.

export function recall(key) {
  return JSON.parse(sessionStorage.getItem(key)) ?? {};
}

export function remember(key, values) {
  sessionStorage.setItem(key, JSON.stringify({ ...recall(key), ...values }));
}

export function forget(key) {
  sessionStorage.removeItem(key);
}
