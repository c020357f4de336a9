// @ts-check
// Swaps in a fresh page every two seconds. Unlike a reload, this outlasts an outage and spares text being copied.

/** @returns {Promise<void>} */
async function refresh() {
  const stale = /** @type {HTMLElement} */ (document.getElementById("stale"));
  try {
    const response = await fetch(location.pathname, { signal: AbortSignal.timeout(5000) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = fresh.querySelector("main");
    stale.hidden = response.ok && main !== null;
    if (stale.hidden && main && !getSelection()?.toString()) {
      const scrolled = [...document.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
      document.querySelector("main")?.replaceWith(main);
      main.querySelectorAll(".scroll").forEach((table, index) => (table.scrollLeft = scrolled[index] ?? 0));
      document.title = fresh.title;
    }
  } catch {
    stale.hidden = false;
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
