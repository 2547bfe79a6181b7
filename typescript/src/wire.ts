// Generated from the server's OpenAPI description by scripts/wire-types. Do not edit.

export type paths = Record<string, never>;
export type webhooks = Record<string, never>;
export interface components {
    schemas: {
        AddGroup: {
            name?: string;
        };
        AddUser: {
            groups?: string[];
            name?: string;
        };
        Ancestor: {
            at_ms: number;
            line: string;
            paths?: components["schemas"]["RawPath"][] | null;
            snapshot: string;
        };
        ApplyPlan: {
            conflicts: components["schemas"]["RawPath"][];
            git_settings: components["schemas"]["RawPath"][];
            ignored: components["schemas"]["RawPath"][];
            kept: components["schemas"]["RawPath"][];
            note?: string | null;
            snapshots: components["schemas"]["PlanSnapshots"];
            top: components["schemas"]["RawPath"];
        };
        AzureBlobSource: {
            account?: string | null;
            account_key?: components["schemas"]["Secret"] | null;
            container?: string;
            endpoint?: string | null;
            identity_client_id?: string | null;
            prefix?: string | null;
            sas_token?: components["schemas"]["Secret"] | null;
        };
        Backlog: {
            conflicts: components["schemas"]["Conflict"][];
            pending: components["schemas"]["PendingChange"][];
            pending_bytes: number;
            pending_count: number;
        };
        BatchFile: {
            data: string;
            write: components["schemas"]["WriteFile"];
        };
        BoxSource: {
            access_token?: components["schemas"]["Secret"] | null;
            box_sub_type?: string | null;
            client_id?: string | null;
            client_secret?: components["schemas"]["Secret"] | null;
            config_credentials?: components["schemas"]["Secret"] | null;
            endpoint_url?: string | null;
            impersonate?: string | null;
            owned_by?: string | null;
            path?: string | null;
            root_folder_id?: string | null;
            token?: components["schemas"]["Secret"] | null;
        };
        BroughtIn: {
            changed: number;
            conflicts: components["schemas"]["RawPath"][];
            refs: components["schemas"]["RawPath"][];
        };
        BuildEvent: {
            kind: "step";
            line: number;
            number: number;
            steps: number;
            text: string;
        } | {
            kind: "cached";
        } | {
            kind: "output";
            text: string;
        } | {
            image: components["schemas"]["ImageInfo"];
            kind: "done";
        } | {
            error: components["schemas"]["Error"];
            kind: "failed";
        } | {
            kind: "keepalive";
        };
        BuildImage: {
            args?: {
                [key: string]: string;
            };
            context?: string | null;
            dockerfile?: string;
            ignore?: string | null;
            limits?: components["schemas"]["Limits"];
            name?: string;
            network?: components["schemas"]["NetworkRules"] | null;
            no_cache?: boolean;
            secrets?: {
                [key: string]: components["schemas"]["Secret"];
            };
            target?: string | null;
        };
        Change: {
            file_kind: components["schemas"]["FileKind"];
            kind: components["schemas"]["ChangeKind"];
            noise?: components["schemas"]["Noisy"] | null;
            path: components["schemas"]["RawPath"];
        };
        ChangeKind: "added" | "modified" | "removed";
        ChangeLine: {
            change: components["schemas"]["Change"];
        } | {
            error: components["schemas"]["Error"];
        } | {
            end: Record<string, unknown>;
        };
        ChangeMode: {
            mode?: number | null;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            user?: string | null;
        };
        ChangeOwner: {
            group?: string | null;
            owner?: string | null;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            user?: string | null;
        };
        CodeContext: {
            cwd: components["schemas"]["RawPath"];
            id: string;
            language: string;
            user: string;
        };
        CodeEvent: {
            started: components["schemas"]["CommandInfo"];
        } | {
            stdout: string;
        } | {
            stderr: string;
        } | {
            result: components["schemas"]["CodeResult"];
        } | {
            exception: components["schemas"]["CodeException"];
        } | {
            keepalive: Record<string, unknown>;
        } | {
            finished: components["schemas"]["CodeOutcome"];
        } | {
            error: components["schemas"]["Error"];
        };
        CodeException: {
            name: string;
            traceback: string;
            value: string;
        };
        CodeOutcome: {
            command: components["schemas"]["CommandInfo"];
            context: string;
            count?: number | null;
        };
        CodeResult: {
            chart?: Record<string, unknown> | null;
            data?: Record<string, unknown> | null;
            extra?: Record<string, unknown> | null;
            html?: string | null;
            is_main_result?: boolean;
            javascript?: string | null;
            jpeg?: string | null;
            json?: unknown;
            latex?: string | null;
            markdown?: string | null;
            pdf?: string | null;
            png?: string | null;
            svg?: string | null;
            text?: string | null;
        };
        CommandEvent: {
            started: components["schemas"]["CommandInfo"];
        } | {
            dropped: {
                bytes: number;
            };
        } | {
            keepalive: Record<string, unknown>;
        } | {
            exited: components["schemas"]["Exit"];
        } | {
            error: components["schemas"]["Error"];
        };
        CommandFrame: {
            kind: 1 | 2 | 3;
            length: number;
            payload: string | components["schemas"]["CommandEvent"];
        };
        CommandInfo: {
            argv: components["schemas"]["RawPath"][];
            cwd: components["schemas"]["RawPath"];
            exit?: components["schemas"]["Exit"] | null;
            gap?: components["schemas"]["Error"] | null;
            id: string;
            language?: string | null;
            pid: number;
            pty: boolean;
            script?: components["schemas"]["RawPath"] | null;
            started_at_ms: number;
            tracking?: components["schemas"]["Tracking"] | null;
            user: string;
        };
        commit_upload_query: {
            checksum?: string;
            size?: number;
        };
        Compression: "none" | "gzip" | "zstd";
        Conflict: {
            kept_as?: components["schemas"]["RawPath"] | null;
            path: components["schemas"]["RawPath"];
        };
        continue_upload_query: {
            offset?: number;
        };
        CopyRules: {
            exclude?: string[];
            include?: string[];
        };
        CreateContext: {
            cwd?: components["schemas"]["RawPath"] | null;
            language?: string | null;
            user?: string | null;
        };
        CreateKey: {
            note?: string;
            tenant?: string;
        };
        CreateLink: {
            operation?: string | null;
            route?: string;
        };
        CreateSandbox: {
            copies?: components["schemas"]["FolderCopy"][];
            cwd?: components["schemas"]["RawPath"] | null;
            defer_services?: boolean;
            durable?: boolean | null;
            entrypoint?: boolean;
            env?: {
                [key: string]: string;
            };
            grants?: components["schemas"]["Grant"][];
            image?: string | null;
            lifetime?: components["schemas"]["Lifetime"];
            limits?: components["schemas"]["Limits"];
            metadata?: {
                [key: string]: string;
            };
            mounts?: components["schemas"]["Mount"][];
            name?: string | null;
            nested?: boolean;
            network?: components["schemas"]["NetworkRules"] | null;
            no_services?: boolean;
            replace_network?: boolean;
            secrets?: {
                [key: string]: components["schemas"]["SandboxSecret"];
            };
            services?: {
                [key: string]: components["schemas"]["Service"];
            };
            snapshot?: string | null;
            sudo?: boolean | null;
            timeout?: number | null;
            tools?: components["schemas"]["Tool"][];
            track?: boolean | null;
            user?: string | null;
            volumes?: components["schemas"]["VolumeMount"][];
        };
        CreateVercelToken: {
            valid_for?: number | null;
        };
        CreateVolume: {
            copy_of?: string | null;
            metadata?: {
                [key: string]: string;
            };
            name?: string;
            size_limit?: number | null;
        };
        delete_volume_query: {
            force?: boolean;
        };
        diff_query: {
            brief?: boolean;
            from?: string;
            from_image?: boolean;
            paths?: components["schemas"]["RawPath"][];
            root?: components["schemas"]["RawPath"];
            sandbox?: string;
            to?: string;
        };
        DiskUsage: {
            free?: number | null;
            images?: number | null;
            layers?: number | null;
            node?: string | null;
            sandboxes: components["schemas"]["ItemUsage"][];
            store: number;
            store_cache?: number | null;
            tenants: components["schemas"]["ItemUsage"][];
            volumes: components["schemas"]["ItemUsage"][];
        };
        Error: {
            code: components["schemas"]["ErrorCode"];
            completed?: number | null;
            current_version?: string | null;
            message: string;
            partial?: boolean;
            paths?: components["schemas"]["RawPath"][];
            snapshot?: string | null;
        };
        ErrorCode: "not_found" | "already_exists" | "permission_denied" | "outside_roots" | "read_only" | "is_a_directory" | "not_a_directory" | "not_a_file" | "not_empty" | "invalid_path" | "cross_device" | "busy" | "conflict" | "version_conflict" | "size_mismatch" | "checksum_mismatch" | "no_space" | "limit_exceeded" | "unsafe_archive" | "corrupt" | "mount_failed" | "service_failed" | "build_failed" | "timeout" | "cancelled" | "outcome_unknown" | "unauthorized" | "sandbox_gone" | "not_running" | "invalid_argument" | "rolled_back" | "unsupported" | "unavailable" | "internal";
        EventKind: "created" | "modified" | "removed" | "renamed" | "metadata" | "overflow";
        Exit: {
            code: number;
            interrupted?: boolean;
            out_of_memory: boolean;
            signal?: number | null;
            timed_out: boolean;
        };
        export_snapshot_query: {
            compression?: components["schemas"]["Compression"];
            path?: components["schemas"]["RawPath"];
        };
        export_tar_query: {
            compression?: components["schemas"]["Compression"];
            exclude?: string[];
            path: components["schemas"]["RawPath"];
            portable?: boolean;
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            user?: string;
        };
        ExposePort: {
            public?: boolean | null;
        };
        FileCall: "write" | "import" | "remove" | "make_dir" | "rename" | "chmod" | "chown" | "symlink" | "add_user" | "add_group";
        FileEvent: {
            cursor: string;
            is_directory: boolean;
            kind: components["schemas"]["EventKind"];
            moved_out?: boolean;
            old_path?: components["schemas"]["RawPath"] | null;
            path: components["schemas"]["RawPath"];
        };
        FileInfo: {
            gid: number;
            group: string;
            identity?: string | null;
            kind: components["schemas"]["FileKind"];
            mode: number;
            modified_ns: number;
            name: components["schemas"]["RawPath"];
            owner: string;
            path: components["schemas"]["RawPath"];
            resolved?: components["schemas"]["Resolved"] | null;
            size: number;
            symlink_target?: components["schemas"]["RawPath"] | null;
            uid: number;
            version: string;
        };
        FileKind: "file" | "directory" | "symlink" | "fifo" | "socket" | "device";
        FingerprintFolder: {
            exclude?: string[];
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            user?: string | null;
        };
        FlushMounts: {
            path?: components["schemas"]["RawPath"] | null;
        };
        FolderCopy: {
            file?: components["schemas"]["RawPath"] | null;
            link?: components["schemas"]["CopyRules"] | null;
            path?: components["schemas"]["RawPath"];
            snapshot?: string;
            unsent?: components["schemas"]["RawPath"][];
        };
        ForkSandbox: {
            metadata?: {
                [key: string]: string;
            };
            name?: string | null;
            snapshot?: string | null;
            timeout?: number | null;
        };
        GcReport: {
            bytes_freed: number;
            bytes_kept: number;
            snapshots_removed: number;
        };
        GcsSource: {
            access_id?: components["schemas"]["Secret"] | null;
            access_token?: components["schemas"]["Secret"] | null;
            bucket?: string;
            endpoint_url?: string | null;
            prefix?: string | null;
            region?: string | null;
            secret_access_key?: components["schemas"]["Secret"] | null;
            service_account_credentials?: components["schemas"]["Secret"] | null;
        };
        get_command_query: {
            wait?: boolean;
        };
        get_operation_query: {
            wait?: boolean;
        };
        Grant: {
            host_path: components["schemas"]["RawPath"];
            path: components["schemas"]["RawPath"];
            read_only?: boolean;
        };
        ImageInfo: {
            added_at_ms: number;
            id: string;
            names: string[];
            platform: string;
            settings?: components["schemas"]["TemplateSettings"];
            size: number;
        };
        import_image_query: {
            name?: string;
        };
        import_snapshot_query: {
            name?: string;
        };
        import_tar_query: {
            exclude?: string[];
            keep_owners?: boolean;
            max_bytes?: number;
            max_members?: number;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            replace?: boolean;
            roots?: components["schemas"]["RawPath"][];
            rules?: components["schemas"]["ImportRules"];
            sync?: boolean;
            user?: string;
        };
        ImportRules: "any" | "portable" | "plain";
        ItemUsage: {
            bytes: number;
            id: string;
            name?: string | null;
        };
        Kept: {
            id: string;
            reason: string;
        };
        KeyInfo: {
            created_at_ms: number;
            id: string;
            note: string;
            tenant: string;
        };
        Lifetime: {
            auto_resume?: boolean;
            on_timeout?: components["schemas"]["OnTimeout"];
            retention?: number | null;
            timeout_per_run?: boolean;
        };
        Limits: {
            cpus?: number | null;
            disk?: number | null;
            memory?: number | null;
            processes?: number | null;
        };
        Lineage: {
            ancestors?: components["schemas"]["Ancestor"][];
            at_ms?: number | null;
            line?: string | null;
        };
        Link: {
            route: string;
        };
        LinkedFolder: {
            path: components["schemas"]["RawPath"];
            rules: components["schemas"]["CopyRules"];
        };
        list_query: {
            depth?: number;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            resolve?: boolean;
            roots?: components["schemas"]["RawPath"][];
            user?: string;
        };
        list_snapshots_query: {
            all?: boolean;
            sandbox?: string;
        };
        ListLine: {
            entry: components["schemas"]["FileInfo"];
        } | {
            error: components["schemas"]["Error"];
        } | {
            end: Record<string, unknown>;
        };
        log_query: {
            as_recorded?: boolean;
            limit?: number;
            max_changes?: number;
            older_than?: string;
            path?: components["schemas"]["RawPath"];
        };
        LogEntry: components["schemas"]["LogEvent"] & {
            after?: string | null;
            at_ms: number;
            before?: string | null;
            change_count?: number;
            changes?: components["schemas"]["Change"][];
            contacted?: string[];
            gap?: components["schemas"]["Error"] | null;
            id: string;
            overlaps?: string[];
            refused?: string[];
            running?: boolean;
            uncovered?: components["schemas"]["RawPath"][];
        };
        LogEvent: {
            command: components["schemas"]["CommandInfo"];
            kind: "command";
        } | {
            call: components["schemas"]["FileCall"];
            kind: "file";
            paths: components["schemas"]["RawPath"][];
        } | {
            kind: "snapshot";
            snapshot: components["schemas"]["SnapshotInfo"];
        } | {
            kind: "restore";
            paths?: components["schemas"]["RawPath"][] | null;
            snapshot: string;
        } | {
            kind: "undo";
            paths?: components["schemas"]["RawPath"][] | null;
            step: string;
        } | {
            kind: "merge";
            paths?: components["schemas"]["RawPath"][] | null;
            sandbox?: string | null;
            snapshot: string;
        } | {
            kind: "unexplained";
        };
        MakeFolder: {
            exist_ok?: boolean | null;
            mode?: number | null;
            parents?: boolean | null;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            user?: string | null;
        };
        MakeSymlink: {
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            target?: components["schemas"]["RawPath"];
            user?: string | null;
        };
        MergeFrom: {
            on_conflict?: components["schemas"]["OnConflict"];
            other?: string;
            paths?: components["schemas"]["RawPath"][] | null;
            stop_processes?: boolean;
        };
        Metrics: {
            at_ms: number;
            cpus_total: number;
            cpus_used: number;
            disk_total: number;
            disk_used: number;
            memory_cached: number;
            memory_total: number;
            memory_used: number;
        };
        Mount: {
            cache_size?: number | null;
            path: components["schemas"]["RawPath"];
            profile?: string | null;
            read_only?: boolean;
            refresh?: number | null;
            source: components["schemas"]["MountSource"];
        };
        MountInfo: components["schemas"]["Backlog"] & {
            cache_size: number;
            path: components["schemas"]["RawPath"];
            profile?: string | null;
            read_only: boolean;
            refresh: number;
            url: string;
        };
        MountSource: (components["schemas"]["S3Source"] & {
            kind: "s3";
        }) | (components["schemas"]["R2Source"] & {
            kind: "r2";
        }) | (components["schemas"]["GcsSource"] & {
            kind: "gcs";
        }) | (components["schemas"]["AzureBlobSource"] & {
            kind: "azure_blob";
        }) | (components["schemas"]["BoxSource"] & {
            kind: "box";
        });
        NameSnapshot: {
            name: string;
        };
        NetworkInfo: {
            allow?: string[] | null;
            contacted?: string[];
            deny: string[];
            enabled: boolean;
            refusals: components["schemas"]["Refusal"][];
        };
        NetworkRules: {
            allow?: string[] | null;
            deny?: string[];
            enabled?: boolean;
        };
        NewKey: components["schemas"]["KeyInfo"] & {
            key: components["schemas"]["Secret"];
        };
        NoiseKind: "git" | "cache" | "temporary" | "log" | "ignored";
        Noisy: {
            kind: components["schemas"]["NoiseKind"];
            top: components["schemas"]["RawPath"];
        };
        OnConflict: "fail" | "ours" | "theirs" | "markers";
        OnTimeout: "delete" | "pause" | "stop";
        OperationStatus: {
            state: "running";
        } | {
            result: unknown;
            state: "succeeded";
        } | {
            error: components["schemas"]["Error"];
            state: "failed";
        } | {
            known_for_ms: number;
            state: "not_seen";
        };
        OutputTail: {
            omitted: number;
            text: string;
        };
        Overwrite: "in_place" | "replace" | "never";
        patch_query: {
            brief?: boolean;
            from?: string;
            from_image?: boolean;
            paths?: components["schemas"]["RawPath"][];
            root?: components["schemas"]["RawPath"];
            sandbox?: string;
            to?: string;
        };
        PendingChange: {
            error?: string | null;
            path: components["schemas"]["RawPath"];
        };
        PlanApply: {
            between?: string[] | null;
            except?: components["schemas"]["RawPath"][];
            folder?: components["schemas"]["FolderCopy"];
            ignore?: string[];
            on_conflict?: components["schemas"]["OnConflict"];
            paths?: components["schemas"]["RawPath"][];
            tracked?: components["schemas"]["RawPath"][];
            undo?: boolean;
        };
        PlanSnapshots: {
            base: string;
            merged: string;
            next_base?: string | null;
            ours: string;
        };
        PortInfo: {
            port: number;
            public: boolean;
            token: string;
            url: string;
        };
        ProcessInfo: {
            command: string;
            pid: number;
        };
        PruneReport: {
            bytes_freed: number;
            kept: components["schemas"]["Kept"][];
            snapshots_removed: number;
        };
        PullEvent: {
            done: number;
            kind: "progress";
            layer: string;
            total: number;
        } | {
            image?: components["schemas"]["ImageInfo"] | null;
            kind: "done";
        } | {
            error: components["schemas"]["Error"];
            kind: "failed";
        };
        PullImage: {
            if_missing?: boolean;
            name?: string;
            password?: components["schemas"]["Secret"] | null;
            username?: string | null;
        };
        Quota: {
            host_access?: boolean;
            limits?: components["schemas"]["Limits"];
            sandboxes?: number | null;
            snapshot_bytes?: number | null;
            snapshots?: number | null;
            volumes?: number | null;
        };
        R2Source: {
            access_key_id?: components["schemas"]["Secret"] | null;
            account_id?: string | null;
            bucket?: string;
            custom_domain?: string | null;
            prefix?: string | null;
            secret_access_key?: components["schemas"]["Secret"] | null;
        };
        RawPath: string;
        read_output_query: {
            offset?: number;
        };
        read_query: {
            if_version?: string;
            length?: number;
            offset?: number;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            stable?: boolean;
            user?: string;
        };
        read_screen_query: {
            attach?: boolean;
            columns?: number;
            rows?: number;
        };
        Ready: number | string;
        real_path_query: {
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            to_change?: boolean;
            user?: string;
        };
        RecordApply: {
            except?: components["schemas"]["RawPath"][];
            note?: string | null;
            path?: components["schemas"]["RawPath"];
            snapshots?: components["schemas"]["PlanSnapshots"];
            undo?: boolean;
        };
        Refusal: {
            at_ms: number;
            count: number;
            reason: string;
            target: string;
        };
        remove_image_query: {
            force?: boolean;
            name?: string;
        };
        RemoveFile: {
            missing_ok?: boolean;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            recursive?: boolean;
            roots?: components["schemas"]["RawPath"][];
            user?: string | null;
        };
        RenameFile: {
            overwrite?: boolean | null;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            target?: components["schemas"]["RawPath"];
            user?: string | null;
        };
        Resolved: {
            accessed_ns: number;
            changed_ns: number;
            kind: components["schemas"]["FileKind"];
            mode: number;
            path: components["schemas"]["RawPath"];
            xattrs: {
                [key: string]: string;
            };
        };
        RestoreReport: {
            before: components["schemas"]["SnapshotInfo"];
            changed: number;
            conflicts?: components["schemas"]["RawPath"][];
            in_use?: components["schemas"]["RawPath"][];
            kept?: components["schemas"]["RawPath"][];
            refs?: components["schemas"]["RawPath"][];
            step?: string;
            stopped?: components["schemas"]["ProcessInfo"][];
            uncovered?: components["schemas"]["RawPath"][];
        };
        RestoreSnapshot: {
            paths?: components["schemas"]["RawPath"][] | null;
            snapshot?: string;
            stop_processes?: boolean;
        };
        RunCode: {
            code?: string;
            context?: string | null;
            env?: {
                [key: string]: string;
            };
            language?: string | null;
            timeout?: number | null;
            track?: boolean;
        };
        S3Source: {
            access_key_id?: components["schemas"]["Secret"] | null;
            bucket?: string;
            endpoint_url?: string | null;
            force_path_style?: boolean | null;
            prefix?: string | null;
            region?: string | null;
            requester_pays?: boolean;
            secret_access_key?: components["schemas"]["Secret"] | null;
            session_token?: components["schemas"]["Secret"] | null;
        };
        SandboxInfo: {
            created_at_ms: number;
            cwd?: components["schemas"]["RawPath"];
            durable?: boolean;
            expires_at_ms?: number | null;
            family?: string | null;
            forked_from?: string | null;
            grants: components["schemas"]["Grant"][];
            id: string;
            image: string;
            lifetime?: components["schemas"]["Lifetime"];
            limits: components["schemas"]["Limits"];
            metadata: {
                [key: string]: string;
            };
            name?: string | null;
            nested?: boolean;
            node?: string | null;
            secrets?: {
                [key: string]: components["schemas"]["SecretInfo"];
            };
            snapshot?: string | null;
            state: components["schemas"]["SandboxState"];
            state_since_ms?: number;
            sudo?: boolean;
            track?: boolean;
            user?: string;
            volumes?: components["schemas"]["VolumeMount"][];
            warnings: string[];
        };
        SandboxSecret: {
            hosts: string[];
            value: components["schemas"]["Secret"];
        };
        SandboxState: "running" | "paused" | "stopped";
        Screen: {
            answers: string;
            application_keys: boolean;
            bracketed_paste: boolean;
            cursor?: number[] | null;
            replaces_scrolled: boolean;
            rows: components["schemas"]["Span"][][];
            scrolled: components["schemas"]["Span"][][];
            wrapped: number[];
        };
        ScreenLine: {
            screen: components["schemas"]["Screen"];
        } | {
            keepalive: Record<string, unknown>;
        } | {
            exited: components["schemas"]["Exit"];
        } | {
            error: components["schemas"]["Error"];
        };
        Secret: string;
        SecretInfo: {
            hosts: string[];
            placeholder: string;
        };
        send_folder_query: {
            since?: string;
        };
        send_stdin_query: {
            close?: boolean;
        };
        SentFolder: {
            report: components["schemas"]["TransferReport"];
            snapshot: string;
        };
        ServerAddress: {
            domain: string;
            is_private: boolean;
            takes_key: boolean;
            url: string;
        };
        ServerProcess: {
            commands: number;
            data_dir: string;
            instance: string;
            pid: number;
            sandboxes: number;
            url?: string | null;
        };
        ServerStatus: {
            automatic_max_age: number;
            process?: components["schemas"]["ServerProcess"] | null;
            version: string;
        };
        Service: {
            argv?: string[];
            command?: string | null;
            cwd?: components["schemas"]["RawPath"] | null;
            env?: {
                [key: string]: string;
            };
            ready?: components["schemas"]["Ready"] | null;
            ready_timeout?: number | null;
            user?: string | null;
        };
        ServiceInfo: {
            command: string;
            error?: string | null;
            exit?: components["schemas"]["Exit"] | null;
            name: string;
            output: string;
            pid?: number | null;
            restarts: number;
            started_at_ms?: number | null;
            state: components["schemas"]["ServiceState"];
        };
        ServiceState: "starting" | "ready" | "restarting" | "finished" | "stopped";
        SetTimeout: {
            timeout?: number | null;
        };
        SetVolumes: {
            volumes: components["schemas"]["VolumeMount"][];
        };
        SignalCommand: {
            signal?: number | null;
        };
        Skipped: {
            path: components["schemas"]["RawPath"];
            reason: string;
        };
        SnapshotInfo: {
            automatic: boolean;
            created_at_ms: number;
            exclude: string[];
            expires_at_ms?: number | null;
            id: string;
            image: string;
            image_fingerprint: string;
            lineage?: components["schemas"]["Lineage"];
            metadata?: {
                [key: string]: string;
            };
            name?: string | null;
            network?: components["schemas"]["NetworkRules"] | null;
            parent?: string | null;
            sandbox?: string | null;
            settings?: components["schemas"]["TemplateSettings"];
            skipped: components["schemas"]["Skipped"][];
            skipped_count: number;
            stored_bytes: number;
            tenant?: string | null;
        };
        Span: {
            background?: string | null;
            foreground?: string | null;
            styles?: string[];
            text: string;
            width: number;
        };
        StartCommand: {
            argv?: components["schemas"]["RawPath"][];
            cwd?: components["schemas"]["RawPath"] | null;
            env?: {
                [key: string]: string;
            };
            keep_output?: boolean;
            pty?: components["schemas"]["TerminalSize"] | null;
            script?: components["schemas"]["RawPath"] | null;
            stdin?: boolean;
            timeout?: number | null;
            track?: boolean;
            user?: string | null;
        };
        StartServices: {
            restart?: string | null;
        };
        stat_query: {
            follow_symlinks?: boolean;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            resolve?: boolean;
            roots?: components["schemas"]["RawPath"][];
            user?: string;
        };
        step_query: {
            max_changes?: number;
        };
        TakeSnapshot: {
            automatic?: boolean;
            exclude?: string[];
            keep_env?: string[];
            metadata?: {
                [key: string]: string;
            };
            name?: string | null;
            retention?: number | null;
            settings?: components["schemas"]["TemplateSettings"] | null;
        };
        TemplateSettings: {
            cmd?: string[] | null;
            cwd?: components["schemas"]["RawPath"] | null;
            entrypoint?: string[] | null;
            env?: {
                [key: string]: string;
            };
            services?: {
                [key: string]: components["schemas"]["Service"];
            };
            sudo?: boolean | null;
            user?: string | null;
            withheld?: string[];
        };
        TenantInfo: {
            name: string;
            quota: components["schemas"]["Quota"];
        };
        TerminalSize: {
            columns: number;
            rows: number;
        };
        Tool: {
            cache?: boolean;
            hidden?: components["schemas"]["RawPath"][];
            path: components["schemas"]["RawPath"];
        };
        Tracking: {
            after?: components["schemas"]["SnapshotInfo"] | null;
            before: components["schemas"]["SnapshotInfo"];
            error?: components["schemas"]["Error"] | null;
            uncovered?: components["schemas"]["RawPath"][];
        };
        TransferReport: {
            bytes: number;
            entries: number;
            skipped: components["schemas"]["Skipped"][];
            skipped_count: number;
        };
        UndoStep: {
            on_conflict?: components["schemas"]["OnConflict"];
            paths?: components["schemas"]["RawPath"][] | null;
            since_ms?: number;
            step?: string | null;
            stop_processes?: boolean;
        };
        Unmount: {
            discard?: boolean;
            path: components["schemas"]["RawPath"];
        };
        UpdateSandbox: {
            env?: {
                [key: string]: string | null;
            };
            lifetime?: components["schemas"]["Lifetime"] | null;
            limits?: components["schemas"]["Limits"];
            metadata?: {
                [key: string]: string;
            } | null;
            secrets?: Record<string, unknown>;
            tools?: components["schemas"]["Tool"][] | null;
            track?: boolean | null;
        };
        UploadInfo: {
            id: string;
            offset: number;
        };
        VercelToken: {
            expires_at_ms: number;
            token: components["schemas"]["Secret"];
        };
        VerifyReport: {
            bytes: number;
            damaged_snapshots: string[];
            problems: string[];
            snapshots: number;
        };
        VolumeInfo: {
            copy_of?: string | null;
            created_at_ms: number;
            id: string;
            metadata: {
                [key: string]: string;
            };
            name: string;
            sandboxes: string[];
            size_limit?: number | null;
        };
        VolumeMount: {
            frozen?: boolean;
            path: components["schemas"]["RawPath"];
            read_only?: boolean;
            volume: string;
        };
        watch_query: {
            cursor?: string;
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            recursive?: boolean;
            roots?: components["schemas"]["RawPath"][];
            user?: string;
        };
        WatchLine: {
            armed: {
                cursor: string;
            };
        } | {
            event: components["schemas"]["FileEvent"];
        } | {
            keepalive: Record<string, unknown>;
        } | {
            error: components["schemas"]["Error"];
        } | {
            end: Record<string, unknown>;
        };
        write_query: {
            append?: boolean;
            checksum?: string;
            clear_xattrs?: string;
            if_version?: string;
            mode?: number;
            modified_ns?: number;
            new_file_mode?: number;
            overwrite?: components["schemas"]["Overwrite"];
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            size?: number;
            sync?: boolean;
            take_ownership?: boolean;
            user?: string;
            xattrs?: string[];
        };
        WriteBatch: {
            files: components["schemas"]["BatchFile"][];
        };
        WriteFile: {
            append?: boolean;
            checksum?: string | null;
            clear_xattrs?: string | null;
            if_version?: string | null;
            mode?: number | null;
            modified_ns?: number | null;
            new_file_mode?: number | null;
            overwrite?: components["schemas"]["Overwrite"];
            path: components["schemas"]["RawPath"];
            privileged?: boolean;
            read_only_roots?: components["schemas"]["RawPath"][];
            roots?: components["schemas"]["RawPath"][];
            size?: number | null;
            sync?: boolean;
            take_ownership?: boolean;
            user?: string | null;
            xattrs?: string[];
        };
    };
    responses: never;
    parameters: never;
    requestBodies: never;
    headers: never;
    pathItems: never;
}
export type $defs = Record<string, never>;
export type operations = Record<string, never>;

export type Wire = components["schemas"];
