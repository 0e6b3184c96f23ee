// A cache of the promises that were used last, so that a page's memory does not grow as it plays.
"use strict";

class Recent {
  /** `free` gets each value that is dropped. */
  constructor(size, free = () => {}) {
    Object.assign(this, { size, free, promises: new Map() });
  }

  has(key) {
    return this.promises.has(key);
  }

  /** The promise for a key, from `load` if it is not kept. One that fails is forgotten, and so is tried again. */
  get(key, load) {
    let promise = this.promises.get(key);
    if (!promise) (promise = load()).catch(() => this.promises.delete(key));
    this.promises.delete(key);
    this.promises.set(key, promise); // A Map keeps its order, so its first entry is the least recently used.
    this.clear(this.size);
    return promise;
  }

  /** Drops all but the `kept` latest. */
  clear(kept = 0) {
    for (const [key, promise] of this.promises) {
      if (this.promises.size <= kept) return;
      this.promises.delete(key);
      promise.then(this.free, () => {});
    }
  }
}
