/**
 * Returns a `fetch` whose event streams survive cuts. Give it to an SDK, or call it yourself.
 *
 * A midstream server's response has one unbroken body: whole events, each once, in order. Another
 * server's stream passes unchanged, and raises if it is a model's answer that stops before its end.
 * Every other response is returned as it is.
 *
 * Reading a body may throw `ResumeFailed`, `StreamTruncated` or `EventTooLarge`. Tell them apart by
 * their `name`. Everything that came before an error is delivered first.
 *
 * @example
 * const openai = new OpenAI({ baseURL, fetch: resumableFetch() });
 */
export function resumableFetch(options?: ResumableFetchOptions): typeof fetch;

export interface ResumableFetchOptions {
  /**
   * The URL of a topic's `GET` and `DELETE` route, if that is not the request's own. It must have
   * the request's origin. A function is asked for each request, and may return nothing.
   */
  location?: string | URL | ((url: URL, init: RequestInit) => string | URL | null | undefined);
  /** The seconds without progress after which a cut is an error. The default is 120. */
  resumeFor?: number;
  /** Called before each attempt to resume or to find a lost response. What it throws ends the call. */
  onReconnect?: (reconnect: Reconnect) => unknown;
  /**
   * Whether aborting, or cancelling the body early, cancels a stream that this call started. The
   * default is `true`. Reloading or closing the page never does.
   */
  cancelOnClose?: boolean;
  /** Whether another server's answer must reach its end. The default is `true`. */
  checkEndings?: boolean;
  /**
   * Whether a page sends `Idempotency-Key` to another origin, whose CORS rules must then allow that
   * header. The default is `false`: such a request fails if it is cut before its response's headers.
   */
  crossOriginKeys?: boolean;
  /** The most of one unfinished event that is held, in UTF-16 code units. The default is 64 Mi. */
  maxEventBytes?: number;
  /** The `fetch` that makes every request. The default is the global one. */
  fetch?: typeof fetch;
}

/** An attempt that is about to be made. */
export interface Reconnect {
  /** Counts from 1 over the whole call. */
  attempt: number;
  /** The seconds of waiting before it. */
  delay: number;
  /** What went wrong. */
  reason: string;
  /** Where the stream will go on, or `""` at its start. */
  lastEventId: string;
}

/** A midstream server's stream was cut and cannot be resumed. */
export interface ResumeFailed extends Error {
  name: "ResumeFailed";
  /** That of the server's refusal, if it refused. */
  statusCode: number | undefined;
  /** That of the last event delivered, or `""`. */
  lastEventId: string;
}

/** Another server's answer stopped before its end. */
export interface StreamTruncated extends Error {
  name: "StreamTruncated";
}

/** An event has grown past `maxEventBytes`. */
export interface EventTooLarge extends Error {
  name: "EventTooLarge";
}
