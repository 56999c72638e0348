// midstream's client for browsers and Node. client.d.ts describes its interface, and
// docs/protocol.md the wire. All times are in seconds.

const FIRST_DELAY = 0.05;
const MAX_DELAY = 5;
const LONGEST_WAIT = 1e5;
// How long a close waits for the end line, after an event that may be the last.
const LAST_LOOK = 0.2;
// How many events of no known kind may come before the one that shows an answer's kind.
const MAX_STRANGERS = 20;
// A topic's route that answers 503 before it starts a stream leaves its key unused too, each time.
const MAX_GATEWAY_ERRORS = 4;

const END = ": end\n";

// Patterns over frames avoid `.` and the `m` flag, which take U+2028 for the end of a line.
const ID = /(^|\n)id: ?([^\n]+)/;
const DONE = /(^|\n)data: ?\[DONE\]/;
const LAST_TYPE =
  /^(message_stop|response.(completed|failed|incomplete)|finish|abort|error|RUN_FINISHED|RUN_ERROR)$/;

/** @type {typeof import("./client.js").resumableFetch} */
export const resumableFetch = (options = {}) => {
  // Taken now, so that the result can replace the global.
  const { fetch = globalThis.fetch } = options;
  return (input, init) => call(fetch, input, init ?? {}, options);
};

/**
 * One call of `fetch`, over any number of connections.
 *
 * `ask` gets the first response, and looks the request's key up if that response is lost. If it is
 * midstream's, the caller gets a body that `follow` fills, resuming after each cut. If it is another
 * server's, `judge` passes it on and checks its ending. A body is read only on demand, so a slow
 * caller is never taken for a silent server, and no error overtakes the events before it.
 *
 * @param {typeof globalThis.fetch} fetch
 * @param {RequestInfo | URL} input
 * @param {RequestInit} init
 * @param {import("./client.js").ResumableFetchOptions} options
 */
async function call(fetch, input, init, options) {
  const { resumeFor = 120, maxEventBytes = 64 << 20, location } = options;
  const request = /** @type {Request | undefined} */ (/** @type {any} */ (input).url && input);
  const page = globalThis.document?.baseURI ?? globalThis.location?.href;
  const url = new URL(request?.url ?? /** @type {string | URL} */ (input), page);
  const method = (init.method ?? request?.method ?? "GET").toUpperCase();
  const headers = new Headers(init.headers ?? request?.headers);
  const signal = init.signal ?? request?.signal;

  const isCrossOrigin = page && url.origin !== globalThis.origin;
  const topic = typeof location === "function" ? location(url, init) : location;
  const topicUrl = topic ? new URL(topic, isCrossOrigin ? url : (page ?? url)) : undefined;
  if (topicUrl && topicUrl.origin !== url.origin) throw TypeError("location has another origin");

  const apiClient = headers.get("x-goog-api-client") ?? "";
  const forGoogle = apiClient.includes("genai");
  if (forGoogle) headers.set("x-goog-api-client", `${apiClient} midstream/1`);

  // Aborted when the caller aborts or closes the body.
  const stopper = new AbortController();
  const stopped = stopper.signal;
  /** @type {URL | undefined} Where to cancel the stream, while that is ours to do. */
  let cancelUrl;
  // Until the server has shown itself, a DELETE might delete whatever the URL names.
  let cancelMethod = "GET";
  let heartbeat = 15;
  let lastId = headers.get("last-event-id") ?? "";
  if (!positionOf(lastId)[0]) lastId = "";
  let lastEvent = "";
  // What the current connection has brought since its last whole frame.
  let tail = "";
  // Closes that connection.
  let drop = ignore;
  let attempts = 0;
  // The next back-off, and when to give up. Both are 0 outside an outage.
  let ceiling = 0;
  let deadline = 0;

  /**
   * The signal is named again, since the copy of a `Request` loses it when garbage is collected.
   * @type {(target: RequestInfo | URL, settings?: RequestInit) => Promise<Response>}
   */
  const transmit = (target, settings = { ...init, signal }) =>
    fetch(target, { ...settings, headers: new Headers(headers) });

  /** Sends the request. It is sent again only if the server says that the app never got it. */
  async function ask() {
    const mayUseKey = method === "POST" && (options.crossOriginKeys || !isCrossOrigin);
    let withKey = mayUseKey && !headers.has("idempotency-key") && (await mayStream());
    for (let gatewayErrors = 0; withKey;) {
      headers.set("idempotency-key", newKey());
      const sentAt = now();
      cancelUrl = keyUrl("stop=1");
      const sent = transmit(request?.clone() ?? input).then(refuseHalfHead);
      const response = await sent.catch((error) => {
        // Only Node tells when a request has not left the machine.
        if (/REFUSED|NOTFOUND|CERT/.test(error.cause?.code)) throw error;
      });
      if (response && !isGatewayError(response)) return response;
      if (response && (await errorOf(response.clone()))?.type === "key_unused") {
        headers.delete("idempotency-key");
        withKey = false;
        cancelUrl = undefined;
      } else {
        const found = await lookUp(sentAt);
        if (found !== "key_unused") return found ?? sent;
        if (response && ++gatewayErrors === MAX_GATEWAY_ERRORS) return sent;
      }
    }
    return transmit(input);
  }

  /**
   * On plain HTTP, browsers take a response that is cut inside its headers for an empty one.
   * @param {Response} response
   */
  const mayBeHalfHead = (response) =>
    page?.startsWith("http:") &&
    response.status === 200 &&
    !/ms_\w{32}/.test(/** @type {string} */ (response.headers.get("midstream-location"))) &&
    !response.headers.get("content-length");

  /** @param {Response} response */
  async function refuseHalfHead(response) {
    if (mayBeHalfHead(response)) {
      const reader = /** @type {ReadableStream} */ (response.clone().body).getReader();
      if (!(await reader.read()).value) throw TypeError("the connection broke");
      reader.cancel().catch(ignore);
    }
    return response;
  }

  /** Whether the answer may be a stream, and the body can be sent again. */
  async function mayStream() {
    // `fetch` demands this option with a body that is a stream.
    if (/** @type {any} */ (init).duplex) return false;
    if (headers.get("accept") !== "application/json" || url.href.includes("stream")) return true;
    // The SDKs say that they accept JSON alone, even when they ask for a stream.
    return /"stream": ?true/.test(
      /** @type {string} */ (init.body ?? (await request?.clone().text())),
    );
  }

  /**
   * The stream that the key names, "key_unused", or nothing if nothing can be known.
   * @param {number} sentAt
   */
  async function lookUp(sentAt) {
    // The wait for the response was no part of an outage.
    deadline &&= deadline + now() - sentAt;
    while (await pause("the connection broke")) {
      const [response, error] = await send(
        "GET",
        keyUrl(`age=${now() - sentAt}`),
        stopped,
        refuseHalfHead,
      );
      if (!response || isGatewayError(response)) continue;
      if (isEventStream(response, 204)) return new Response(END, { headers: response.headers });
      if (isEventStream(response) && response.headers.get("midstream-location")) return response;
      response.body?.cancel().catch(ignore);
      if (error?.type === "key_unused") return "key_unused";
      if (error?.type !== "key_pending") return;
      deadline = 0;
      ceiling = FIRST_DELAY;
    }
  }

  /** @param {string} question */
  function keyUrl(question) {
    const target = new URL(topicUrl ?? url);
    target.search += `${target.search && "&"}${topicUrl ? "" : "midstream=key&"}midstream_${question}`;
    return target;
  }

  /**
   * A midstream server's events, each once, until the end line.
   * @param {Response | void} response
   * @param {URL | undefined} resumeUrl
   */
  async function* follow(response, resumeUrl) {
    headers.delete("content-type");
    headers.delete("content-length");
    ceiling = deadline = 0;
    let error;
    for (let farthest = 0; ;) {
      let reason = "the connection broke";
      let status;
      if (response && isEventStream(response)) {
        let advanced = false;
        let ended = false;
        for (let next = open(response, true), piece; (piece = await next());) {
          const [frames, chunk, raw] = piece;
          let events = frames.filter(hasData);
          ended ||= frames.some(isEndLine);
          while (isDropNotice(events.at(-1))) {
            // Heartbeats are progress, and those before a notice are part of its frame.
            if (/** @type {string} */ (events.pop())[0] === ":") ceiling = deadline = 0;
          }
          if (!advanced) events = events.filter(newAfter(lastId));
          if (!events.length) continue;
          advanced = true;
          lastEvent = /** @type {string} */ (events.at(-1));
          lastId = idOf(events.findLast(idOf)) ?? lastId;
          // Google's SDK for JavaScript sees an error only in a chunk of its own.
          for (const batch of forGoogle ? events.map((event) => [dataLines(event)]) : [events]) {
            const text = [...batch, ""].join("\n\n");
            yield text === raw ? chunk : encode(text);
          }
        }
        if (ended || isEndLine(tail)) break;
        // Bytes that came before are no progress, or an event that never gets through would loop.
        if (advanced || tail.length > farthest || tail[0] === ":") {
          farthest = tail.length;
          ceiling = deadline = 0;
        }
      } else if (response) {
        status = response.status;
        if (status === 204) break;
        reason = `the server answered ${status} ${error?.message ?? ""}`;
        // A 200 that is no stream comes from something on the way, such as a captive portal.
        if (!/200|408|425|429|5../.test(/** @type {any} */ (status))) throw failure(reason, status);
      }

      // No resume gets past an event without an id. Only a closing error should be one.
      if (lastEvent && !idOf(lastEvent)) {
        if (isLast(lastEvent) && !hasData(tail)) break;
        throw failure("its last event has no id");
      }
      if (!resumeUrl) throw failure("it has no location");
      if (!(await pause(reason, Number(response?.headers.get("retry-after")) || 0))) {
        throw failure(`no progress for ${resumeFor} s; ${reason}`, status);
      }
      [response, error] = await send("GET", resumeUrl, stopped);
    }
    cancelUrl = undefined;
    if (!forGoogle) yield encode(END);
  }

  /**
   * A filter for a connection's first events, since a proxy may have dropped our `Last-Event-ID`.
   * @param {string} id
   */
  function newAfter(id) {
    const [stream, last] = positionOf(id);
    let joined = !stream;
    return (/** @type {string} */ event) => {
      const [other, seq] = positionOf(idOf(event));
      if (joined || other !== stream) return true;
      // A task's seq may jump between its turns, but a generated stream's never does.
      if (seq > last + 1 && stream.startsWith("ms_")) {
        throw failure(`the server went from event ${last} to event ${seq}`);
      }
      return (joined = seq > last);
    };
  }

  /**
   * Another server's bytes as they come, and then an error if they are an answer that is not whole.
   * @param {Response} response
   */
  async function* judge(response) {
    const [see, isCut] = watchAnswer(response.headers.has("x-vercel-ai-ui-message-stream"));
    let isEmpty = true;
    for (let next = open(response, false), piece; (piece = await next());) {
      const [frames, chunk] = piece;
      isEmpty = false;
      frames.forEach(see);
      yield chunk;
    }
    if (isCut(tail) || (isEmpty && mayBeHalfHead(response))) {
      throw named("StreamTruncated", "the stream was cut");
    }
  }

  /**
   * Reads one connection. A resumable one simply ends when it breaks, misses three heartbeats, or
   * may have been left behind on another network.
   * @param {Response} response
   * @param {boolean} resumable
   */
  function open(response, resumable) {
    const reader = /** @type {ReadableStream<Uint8Array>} */ (response.body).getReader();
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    const unlisten = listen(() => drop(), [resumable && globalThis, "online"]);
    // What is dropped if it comes next: a BOM at first, and the LF of a CRLF.
    let skipped = "\ufeff";
    tail = "";
    drop = () => {
      unlisten();
      reader.cancel().catch(ignore);
    };

    /** The next chunk, its text, and the frames that it completes. */
    return async () => {
      if (tail.length > maxEventBytes) throw named("EventTooLarge", "an event is too large");
      const watchdog = resumable ? after(3 * heartbeat, drop) : undefined;
      let chunk;
      try {
        chunk = (await reader.read()).value;
      } catch (error) {
        if (!resumable) throw error;
      }
      clearTimeout(watchdog);
      stopped.throwIfAborted();
      if (!chunk) return drop();

      // Decoding is several times faster when no character can be left unfinished.
      const raw = decoder.decode(chunk, { stream: !(/** @type {number} */ (chunk.at(-1)) < 128) });
      let text = raw[0] === skipped ? raw.slice(1) : raw;
      if (raw) skipped = raw.endsWith("\r") ? "\n" : "";
      if (text.includes("\r")) text = text.replace(/\r\n?/g, "\n");
      // Only new text is searched, so that a long event costs no more than its length.
      if (text[0] === "\n" && tail.endsWith("\n")) {
        tail = tail.slice(0, -1);
        text = `\n${text}`;
      }
      const frames = text.split("\n\n");
      frames[0] = tail + frames[0];
      tail = /** @type {string} */ (frames.pop());
      return /** @type {const} */ ([frames, chunk, raw]);
    };
  }

  /**
   * Waits until the next attempt is due, or says that there is to be none.
   * @param {string} reason
   */
  async function pause(reason, atLeast = 0) {
    stopped.throwIfAborted();
    deadline ||= now() + atLeast + resumeFor;
    const delay = Math.min(atLeast + (ceiling * (1 + Math.random())) / 2, deadline - now());
    if (delay < 0) return false;
    ceiling = Math.min(2 * ceiling || FIRST_DELAY, MAX_DELAY);
    options.onReconnect?.({ attempt: ++attempts, delay, reason, lastEventId: lastId });
    if (await sleep(delay, stopped)) ceiling = deadline = 0;
    stopped.throwIfAborted();
    return true;
  }

  /**
   * Sends a request of our own, with the first one's credentials. Gives its response, if one
   * comes, and the error that this reports.
   * @param {string} method
   * @param {URL} target
   * @param {AbortSignal} [until]
   * @param {typeof refuseHalfHead} [vet]
   * @returns {Promise<[Response | void, any]>}
   */
  async function send(method, target, until, vet) {
    const attempt = new AbortController();
    const abort = () => attempt.abort();
    const timer = after(Math.min(3 * heartbeat, resumeFor + 1), abort);
    const unlisten = listen(abort, [until, "abort"]);
    // This header, or a cache mode that adds it, would make the server take us for an EventSource.
    headers.delete("cache-control");
    headers.delete("last-event-id");
    // A header holds bytes, and a task's id any text. The caller's own id came as a header.
    const id = lastEvent ? String.fromCharCode(...encode(lastId)) : lastId;
    if (id && until) headers.set("last-event-id", id);
    const response = await transmit(target.href, {
      credentials: request?.credentials,
      ...init,
      method,
      body: null,
      cache: "default",
      redirect: "manual",
      keepalive: !until,
      signal: attempt.signal,
    })
      .then(vet)
      .catch(ignore);
    const error = response && !isEventStream(response) && (await errorOf(response));
    clearTimeout(timer);
    unlisten();
    return [response, error];
  }

  /** Ends the call early, and cancels the stream if the call started it and it is not over. */
  async function stop() {
    stopper.abort(signal?.reason);
    drop();
    if (!cancelUrl || options.cancelOnClose === false || isEndLine(tail) || isLast(lastEvent)) {
      return;
    }
    for (let tries = 3; tries--;) {
      const [response] = await send(cancelMethod, cancelUrl);
      if (response && response.status < 500) return;
    }
  }

  /**
   * @param {string} reason
   * @param {number} [statusCode]
   */
  function failure(reason, statusCode) {
    const message = `the stream cannot be resumed: ${reason}`;
    return named("ResumeFailed", message, { statusCode, lastEventId: lastId });
  }

  signal?.throwIfAborted();
  const unlisten = listen(stop, [signal, "abort"]);
  /** @param {unknown} error */
  const fail = (error) => {
    unlisten();
    drop();
    throw error;
  };
  const first = await ask().catch(fail);
  const reference = first.headers.get("midstream-location");
  const interval = first.headers.get("midstream-heartbeat");
  const isOurs = reference || interval;
  if (!isEventStream(first) || !first.body || (!isOurs && options.checkEndings === false)) {
    unlisten();
    return first;
  }

  heartbeat = Number(interval) || heartbeat;
  const firstUrl = first.url || url.href;
  const resumeUrl = locate(reference || (method === "GET" && firstUrl), topicUrl ?? firstUrl, url);
  // A GET may be a second reader of a topic's stream, so it never counts as having started one.
  cancelMethod = "DELETE";
  cancelUrl = method === "GET" || lastId ? undefined : resumeUrl;
  const chunks = isOurs ? follow(first, resumeUrl) : judge(first);

  /** @type {UnderlyingDefaultSource<Uint8Array>} */
  const source = {
    async pull(body) {
      const { value } = await chunks.next().catch(fail);
      if (value) return body.enqueue(value);
      unlisten();
      body.close();
    },
    async cancel() {
      unlisten();
      if (cancelUrl) await Promise.race([chunks.next().catch(ignore), sleep(LAST_LOOK)]);
      stop();
      first.body?.cancel().catch(ignore);
    },
  };
  const response = new Response(new ReadableStream(source, { highWaterMark: 0 }), first);
  return Object.defineProperty(response, "url", { value: firstUrl });
}

/**
 * The URL that a `Midstream-Location` means, unless it has another origin than the request.
 * @param {string | false} reference
 * @param {URL | string} base
 * @param {URL} requestUrl
 */
const locate = (reference, base, requestUrl) => {
  if (!reference) return;
  const url = new URL(reference, base);
  // A topic's route may have a query of its own, which the response cannot know.
  for (const [name, value] of /** @type {URL} */ (base).searchParams ?? []) {
    if (!url.searchParams.has(name)) url.searchParams.set(name, value);
  }
  if (url.origin === requestUrl.origin) return url;
};

/**
 * Two functions: one sees a stream's frames, and one says from its tail if it is a cut answer.
 * @param {boolean} announced Whether a header has said that the stream is an answer.
 * @returns {[(frame: string) => void, (tail: string) => unknown]}
 */
const watchAnswer = (announced) => {
  // Whether each choice is finished. It stays empty for a stream of no known kind.
  const finished = new Map(announced ? [[0, false]] : []);
  let endsAtDone = true;
  let ended = false;
  let count = 0;

  /** @param {string} frame */
  function see(frame) {
    if (finished.size ? finished.get(0) === false && isPlainDelta(frame) : count > MAX_STRANGERS) {
      return;
    }
    const event = payloadOf(frame);
    const { type, choices, candidates } = event ?? {};
    if (hasData(frame)) count++;
    if (
      (type === "message_start" && event.message) ||
      (type === "response.created" && event.response) ||
      (type === "RUN_STARTED" && event.threadId && event.runId)
    ) {
      finished.set(0, (ended = endsAtDone = false));
    }
    if (event?.delta?.stop_reason) finished.set(0, true);
    for (const choice of [choices ?? candidates ?? []].flat()) {
      const { index = 0, delta, content, finish_reason, finishReason } = choice ?? {};
      if (delta instanceof Object || (finish_reason && finished.size)) {
        finished.set(index, finish_reason || (!delta.content && !!finished.get(index)));
      }
      // Gemini's finish reason holds until more content comes, and not while its code is run.
      if (content?.parts || (finishReason && finished.size)) {
        finished.set(index, finishReason && !frame.includes('"executableCode"'));
      }
    }
    ended ||= DONE.test(frame) ? endsAtDone : endsAnswer(event);
  }

  /** @param {string} tail */
  function isCut(tail) {
    see(tail);
    const isHalf = hasData(tail) && !payloadOf(tail);
    return !ended && [...finished.values()].some((reason) => isHalf || !reason);
  }

  return [see, isCut];
};

/** @param {any} event */
const endsAnswer = (event) => event?.error || LAST_TYPE.test(event?.type);

/**
 * Whether this frame alone ends an answer, well or badly.
 * @param {string} frame
 */
const isLast = (frame) => {
  const event = payloadOf(frame);
  return DONE.test(frame) || endsAnswer(event) || event?.candidates?.[0]?.finishReason;
};

/**
 * Whether a frame only adds to an answer's first choice, so that it need not be parsed. A last
 * event may hold a `delta` of the app's own, but it also has a reason, a response or a run's id.
 * @param {string} frame
 */
const isPlainDelta = (frame) =>
  frame.includes('"delta":') && !/eason": ?"|index": ?[1-9]|error"|response"|runId/.test(frame);

/** @param {string} frame */
const isEndLine = (frame) => !hasData(frame) && /(^|\n): end\n?$/.test(frame);

/** @param {any} frame Or nothing, which is no notice. */
const isDropNotice = (frame) => !idOf(frame) && /reader_dropped/i.test(frame);

/** @param {string} frame */
const hasData = (frame) => /(^|\n)data/.test(frame);

/** @param {string} frame */
const dataLines = (frame) => frame.split("\n").filter(hasData).join("\n");

/** @param {any} frame Or nothing, which has no id. */
const idOf = (frame) => ID.exec(frame)?.[2];

/**
 * A frame's data as JSON, if it is that.
 * @param {string} frame
 */
const payloadOf = (frame) => {
  try {
    return JSON.parse(dataLines(frame).replace(/(^|\n)data:/g, ""));
  } catch {
    return undefined;
  }
};

/**
 * An event id's stream and seq. The stream is empty if the id has no seq.
 * @param {any} id
 * @returns {[string, number]}
 */
const positionOf = (id) => {
  const [, stream = "", seq] = /(.*):(\d+)$/.exec(id) ?? [];
  return [stream, +seq];
};

/** @param {Response} response */
const isEventStream = (response, status = 200) =>
  response.status === status &&
  /text\/event-stream/i.test(/** @type {string} */ (response.headers.get("content-type")));

/** @param {Response} response */
const isGatewayError = ({ status }) => status > 501 && status < 505;

/** @param {Response} response */
const errorOf = (response) => response.json().then((body) => body?.error, ignore);

// Pages on plain HTTP lack `crypto.randomUUID`.
const newKey = () =>
  crypto.getRandomValues(new Uint8Array(32)).reduce((key, n) => key + (n % 16).toString(16), "mk_");

/**
 * Adds a listener to those of the targets that exist, and returns the function that removes it.
 * @param {(event: Event) => unknown} listener
 * @param {[any, string][]} events
 */
const listen = (listener, ...events) => {
  for (const [target, type] of events) target?.addEventListener?.(type, listener);
  return () => {
    for (const [target, type] of events) target?.removeEventListener?.(type, listener);
  };
};

/**
 * Waits, and says whether an abort or the return of the network or the tab cut the wait short.
 * @param {number} seconds
 * @param {AbortSignal} [signal]
 */
const sleep = (seconds, signal) =>
  new Promise((resolve) => {
    /** @param {Event} [event] */
    const wake = (event) => {
      clearTimeout(timer);
      unlisten();
      resolve(event);
    };
    const timer = after(seconds, wake);
    const unlisten = listen(
      wake,
      [signal, "abort"],
      [globalThis, "online"],
      [globalThis.document, "visibilitychange"],
    );
  });

/**
 * @param {number} seconds
 * @param {() => unknown} action
 */
const after = (seconds, action) => setTimeout(action, 1000 * Math.min(seconds, LONGEST_WAIT));

/** @type {(name: string, message: string, details?: object) => Error} */
const named = (name, message, details) => Object.assign(Error(message), { name }, details);
/** @param {string} text */
const encode = (text) => new TextEncoder().encode(text);
const now = () => performance.now() / 1000;
const ignore = () => {};
