// Asks the agent for data while the page can be seen, and says whether that data is current.

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 3000;

export class Poller {
  /** "waiting" for an answer after a break, "live", "frozen" by the reader, or "lost". */
  state = "waiting";
  failure = "";
  #answeredAt = 0;
  #cursor = "";
  #isFrozen = false;
  #request = null;
  #timer;
  #onChange;

  /** `onChange` gets each answer, or nothing when only `state` has changed. */
  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.restart());
  }

  freeze(isFrozen) {
    this.#isFrozen = isFrozen;
    this.restart();
  }

  restart() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    this.#request = null;
    if (this.state !== "lost") this.state = this.#isFrozen ? "frozen" : "waiting";
    this.#onChange();
    if (!this.#isFrozen && !document.hidden) this.#poll();
  }

  async #poll() {
    if (this.state === "live" && Date.now() - this.#answeredAt > INTERVAL_MS + TIMEOUT_MS) {
      this.state = "waiting"; // this computer has slept
      this.#onChange();
    }
    const request = (this.#request = new AbortController());
    const deadline = setTimeout(() => request.abort(), TIMEOUT_MS);
    const outcome = await ask(this.#cursor, request.signal);
    clearTimeout(deadline);
    if (request !== this.#request) return;
    this.#timer = setTimeout(() => this.#poll(), INTERVAL_MS);
    this.state = outcome.answer ? "live" : "lost";
    this.failure = outcome.failure ?? "";
    if (outcome.answer) [this.#cursor, this.#answeredAt] = [outcome.answer.cursor, Date.now()];
    this.#onChange(outcome.answer);
  }
}

async function ask(cursor, signal) {
  const url = new URL(`data?cursor=${encodeURIComponent(cursor)}`, import.meta.url);
  url.username = url.password = ""; // fetch refuses them, and the browser sends them anyway
  try {
    const response = await fetch(url, { signal });
    if (!response.ok) return { failure: `The request gets HTTP ${response.status}` };
    const answer = await response.json().catch(() => null);
    if (answer?.cursor) return { answer };
    if (!signal.aborted) return { failure: "The answer is not the agent's" };
  } catch {
    if (!signal.aborted) return { failure: "The connection fails" };
  }
  return { failure: `The request takes over ${TIMEOUT_MS / 1000} s` };
}
